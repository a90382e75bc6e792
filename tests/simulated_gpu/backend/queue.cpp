// How far the device lags behind the host, and when the host waits for it.
//
// Kernels run at once, since the host cannot look at device memory and so cannot tell. It can look at the
// destination of a non-blocking copy to the host (a download). That therefore holds 0xFF bytes, which
// are NaN or -1, until the host has waited for the copy or has been told that it is done.
#include <ATen/ops/full.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "backend.h"

namespace simulated {
namespace {

struct Download {
  int64_t position;
  Tensor destination;
  Tensor values;
};

// The numbers of `torch.cuda.set_sync_debug_mode`.
enum DebugMode { kAllow, kWarn, kError };

std::recursive_mutex queue_mutex;
auto& downloads = *new std::deque<Download>();  // Never destroyed: its tensors must not outlive Python.
std::atomic<int64_t> queued = 0;                // Positions count the work that was given to the device.
int64_t finished = 0;
int64_t polled = 0;
std::atomic<int64_t> waits = 0;
std::atomic<int> debug_mode = kAllow;

void finish_until(int64_t position) {
  std::vector<Download> done;  // Freed after the lock is released, as freeing a tensor may need the GIL.
  std::lock_guard lock(queue_mutex);
  InsideKernel inside;
  c10::InferenceMode allow_writes_to_inference_tensors;
  while (!downloads.empty() && downloads.front().position <= position) {
    done.push_back(std::move(downloads.front()));
    downloads.pop_front();
    done.back().destination.copy_(done.back().values);
  }
  finished = std::max(finished, position);
}

void fill_with_garbage(const Tensor& tensor) {
  Tensor bytes = at::full({tensor.element_size()}, 0xFF, tensor.options().dtype(at::kByte));
  tensor.copy_(bytes.view(tensor.scalar_type()).squeeze());
}

}  // namespace

void note_kernel_launch() { ++queued; }

void queue_download(const Tensor& destination, const Tensor& values) {
  Download download{0, destination.tensor_data(), values.clone()};
  fill_with_garbage(destination);
  std::lock_guard lock(queue_mutex);
  download.position = ++queued;
  downloads.push_back(std::move(download));
}

// The device works in order, so a copy back to it sees what earlier downloads wrote, without a wait.
void finish_downloads_into(const Tensor& destination) {
  int64_t last = 0;
  {
    std::lock_guard lock(queue_mutex);
    for (const Download& download : downloads) {
      if (download.destination.is_alias_of(destination)) {
        last = download.position;
      }
    }
  }
  finish_until(last);
}

int64_t queue_position() { return queued; }

// Whether the device has got this far. It says no once, so that callers meet both answers.
bool poll(int64_t position) {
  {
    std::lock_guard lock(queue_mutex);
    if (position > std::max(finished, polled)) {
      polled = position;
      return false;
    }
  }
  finish_until(position);
  return true;
}

void wait_until(int64_t position, Wait kind, const std::string& cause) {
  TORCH_CHECK(!is_capturing(), "operation not permitted when stream is capturing: ", cause);
  if (kind == Wait::kHidden) {
    TORCH_CHECK(debug_mode != kError, "called a synchronizing ", kDeviceType, " operation: ", cause);
    if (debug_mode == kWarn) {
      TORCH_WARN("called a synchronizing ", kDeviceType, " operation: ", cause);
    }
  }
  if (position > finished) {
    ++waits;
    finish_until(position);
  }
}

void wait_for_device(Wait kind, const std::string& cause) { wait_until(++queued, kind, cause); }

extern "C" {

int64_t wait_count() { return waits; }

int get_sync_debug_mode() { return debug_mode; }

void set_sync_debug_mode(int mode) { debug_mode = mode; }

}  // extern "C"
}  // namespace simulated
