// Device memory and pinned memory. Both come from the host's heap, and differ in what torch is told.
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "backend.h"

namespace simulated {
namespace {

// An allocator that knows its live blocks, to answer `is_pinned` and `memory_stats`.
template <bool kIsOnHost>
class Pool final : public c10::Allocator {
 public:
  // It is never destroyed, since tensors may still be freed while the process exits.
  static Pool& get() {
    static Pool* pool = new Pool();
    return *pool;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    void* block = c10::alloc_cpu(nbytes);
    if (block != nullptr) {
      std::lock_guard lock(mutex_);
      sizes_[static_cast<const char*>(block)] = nbytes;
      allocated_ += nbytes;
      peak_ = std::max(peak_, allocated_);
    }
    Device device = kIsOnHost ? Device(c10::kCPU) : Device(kDeviceType, current_device());
    return {block, block, &release, device};
  }

  void copy_data(void* destination, const void* source, size_t nbytes) const override {
    default_copy_data(destination, source, nbytes);
  }

  bool contains(const void* pointer) {
    std::lock_guard lock(mutex_);
    const char* address = static_cast<const char*>(pointer);
    auto next = sizes_.upper_bound(address);
    if (next == sizes_.begin()) {
      return false;
    }
    auto [start, nbytes] = *std::prev(next);
    return address < start + nbytes;
  }

  int64_t allocated() const { return allocated_; }
  int64_t peak() const { return peak_; }

 private:
  // A loader's worker may be forked while another thread allocates. It must not inherit a held lock.
  Pool() {
    auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* block) {
    Pool& pool = get();
    std::lock_guard lock(pool.mutex_);
    pool.allocated_ -= pool.sizes_.extract(static_cast<const char*>(block)).mapped();
    c10::free_cpu(block);
  }

  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
  int64_t allocated_ = 0;
  int64_t peak_ = 0;
};

using DevicePool = Pool<false>;
using PinnedPool = Pool<true>;

[[gnu::unused]] const bool is_allocator_set = (c10::SetAllocator(kDeviceType, &DevicePool::get()), true);

}  // namespace

c10::Allocator* device_allocator() { return &DevicePool::get(); }

c10::Allocator* pinned_allocator() { return &PinnedPool::get(); }

bool is_pinned(const void* pointer) { return PinnedPool::get().contains(pointer); }

void resize_storage(c10::StorageImpl* storage, size_t nbytes) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr block = device_allocator()->allocate(nbytes);
  std::copy_n(
      static_cast<const char*>(storage->data()),
      std::min(nbytes, storage->nbytes()),
      static_cast<char*>(block.get()));
  storage->set_data_ptr_noswap(std::move(block));
  storage->set_nbytes(nbytes);
}

extern "C" {

int64_t allocated_bytes() { return DevicePool::get().allocated(); }

int64_t peak_allocated_bytes() { return DevicePool::get().peak(); }

void resize_device_storage(c10::StorageImpl* storage, size_t nbytes) { resize_storage(storage, nbytes); }

}  // extern "C"
}  // namespace simulated
