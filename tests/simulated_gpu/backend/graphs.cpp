// Graph capture. A graph is a list of kernels, each bound to the memory that it used during the capture.
//
// A real capture runs nothing. Here the kernels have to run, to learn the shapes of their results, so
// the memory that they touch is saved first and put back when the capture ends.
#include <unordered_map>

#include "backend.h"

namespace simulated {
namespace {

struct SavedStorage {
  c10::Storage storage;
  std::vector<char> bytes;
};

struct Graph {
  std::vector<std::function<void()>> kernels;
  std::unordered_map<c10::StorageImpl*, SavedStorage> before_capture;
};

thread_local Graph* capturing = nullptr;  // Other threads go on as usual.

}  // namespace

bool is_capturing() { return capturing != nullptr; }

void keep_unchanged_by_capture(const c10::Storage& storage) {
  if (is_capturing() && !capturing->before_capture.contains(storage.unsafeGetStorageImpl())) {
    const char* start = static_cast<const char*>(storage.data());
    capturing->before_capture[storage.unsafeGetStorageImpl()] = {storage, {start, start + storage.nbytes()}};
  }
}

void add_to_graph(std::function<void()> kernel) { capturing->kernels.push_back(std::move(kernel)); }

extern "C" {

Graph* begin_capture() { return capturing = new Graph(); }

bool is_thread_capturing() { return is_capturing(); }

void end_capture() {
  for (const auto& [_, saved] : capturing->before_capture) {
    std::ranges::copy(saved.bytes, static_cast<char*>(saved.storage.mutable_data()));
  }
  capturing->before_capture.clear();
  capturing = nullptr;
}

// Returns null, or the message of a kernel's error, since an exception cannot pass through ctypes.
const char* replay_graph(const Graph* graph) {
  thread_local std::string message;
  InsideKernel inside;
  note_kernel_launch();
  try {
    for (const auto& kernel : graph->kernels) {
      kernel();
    }
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
  return nullptr;
}

void delete_graph(Graph* graph) { delete graph; }

}  // extern "C"
}  // namespace simulated
