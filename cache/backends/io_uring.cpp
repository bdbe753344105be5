// Fixed buffers, in a sparse table of the caller's ring. That takes only calls on its descriptor,
// so it works whichever library made the ring.
#include <sys/uio.h>

#include <array>
#include <cerrno>
#include <memory>
#include <mutex>
#include <new>
#include <numeric>

#include "base/containers/arena.h"
#include "base/linux/descriptor.h"
#include "base/linux/proc_bytes.h"
#include "base/lock.h"
#include "base/threads.h"
#include "cache/backends/device.h"
#include "runtime/pin_budget.h"

namespace pinwatch::cache {
namespace {

// The kernel's limits.
constexpr size_t kBuffers = 16384;
constexpr size_t kLargestBuffer = size_t{1} << 30;

// A clone copies the whole table, which pays only where pinning takes longer.
constexpr size_t kSmallestClone = size_t{16} << 20;

// Older kernels unpin a removed buffer about a second later, and count it as locked until then.
constinit std::atomic<sys::Nanos> all_unpinned_by{0};  // relaxed

// Held around each change of a table that the kernel counts, so that the change of the process's
// count is that buffer's alone.
PINWATCH_FORK_WIPED(Lock<LockRank::kLeaf>, counting);

// Nothing else tells which pages are huge on every kernel, and for every size of huge page.
size_t pinned_by_process(const Descriptor& status) { return proc_bytes(status, "VmPin:"); }

class BufferTable {
 public:
  explicit BufferTable(int ring) : ring_(ring) {
    std::iota(free_.begin(), free_.end(), uint16_t{0});
  }

  // The flag for an empty table came in Linux 5.19, but an array of empty buffers works from 5.14.
  int create() const {
    constexpr size_t kBytes = kBuffers * sizeof(iovec);
    void* const none = map_private(kBytes);
    if (none == nullptr) return -ENOMEM;
    linux_abi::UringTable table{};
    table.count = kBuffers;
    table.buffers = address_of(none);
    const int error = sys::status(SYS_io_uring_register, ring_, linux_abi::kUringRegisterTable,
                                  &table, sizeof(table));
    unmap_private(none, kBytes);
    return error;
  }

  void destroy() const {
    sys::call(SYS_io_uring_register, ring_, linux_abi::kUringUnregisterBuffers, nullptr, 0);
  }

  // Whether the ring has IORING_SETUP_SINGLE_ISSUER, which only another thread's -EEXIST shows.
  // One that is still disabled has no issuer yet, and as a rule waits for one.
  bool serves_one_thread() {
    if (sys::call(SYS_io_uring_enter, ring_, 0, 0, 0, nullptr, 0) == -EBADFD) return true;
    constexpr int kUnknown = 1;
    trial_.store(kUnknown);
    const auto attempt = [](void* self) {
      auto& table = *static_cast<BufferTable*>(self);
      table.trial_.store(table.update(0, {}));
    };
    if (!start_background_thread("pinwatch-trial", attempt, this, kSmallStack)) return false;
    sys::poll_until(sys::kNever, [&] { return trial_.load() != kUnknown; });
    return trial_.load() == -EEXIST;
  }

  int add(pinwatch_region& region) {
    if (is_in_a_device(region) || region.dmabuf_fd >= 0) return -EOPNOTSUPP;
    if (region.length > kLargestBuffer) return -E2BIG;
    {
      const std::lock_guard guard(lock_);
      if (taken_ - returned_ == kBuffers) return -ENOMEM;
      region.lkey = free_[taken_++ % kBuffers];
    }
    counted_[region.lkey] =
        Range::clamped(address_of(region.address), region.length).pages().size();
    if (can_clone_ && region.length >= kSmallestClone && is_background_thread() &&
        pin_elsewhere(region.lkey, {region.address, region.length})) {
      return 0;
    }
    const bool is_kept = region.kind != PINWATCH_KIND_UNCACHED;
    const sys::Nanos deadline = all_unpinned_by.load(std::memory_order_relaxed);
    int error = set(region.lkey, {region.address, region.length}, is_kept);
    while (error == -ENOMEM && sys::now() < deadline) {
      sys::sleep_for(20 * sys::kMillisecond);
      error = set(region.lkey, {region.address, region.length}, is_kept);
    }
    if (error != 0) give_back(region.lkey);
    return error;
  }

  int remove(const pinwatch_region& region) {
    const int error = set(region.lkey, {}, false);
    if (error != 0) return error;
    if (unpins_late_) all_unpinned_by.store(sys::now() + kLateUnpinning, std::memory_order_relaxed);
    give_back(region.lkey);
    return 0;
  }

  [[nodiscard]] size_t counted_bytes(uint32_t index) const { return counted_[index]; }
  [[nodiscard]] bool unpins_late() const { return unpins_late_; }

 private:
  [[nodiscard]] int set(uint32_t index, iovec buffer, bool measures) {
    if (!is_limited_) return update(index, buffer);
    const Descriptor status =
        measures ? Descriptor::open("/proc/thread-self/status", O_RDONLY) : Descriptor();
    const std::lock_guard guard(counting);
    if (!status.valid()) return update(index, buffer);
    const size_t before = pinned_by_process(status);
    const int error = update(index, buffer);
    // The kernel counts nothing for a ring that was made with CAP_IPC_LOCK.
    const size_t after = pinned_by_process(status);
    if (error == 0 && after != 0 && after >= before) counted_[index] = after - before;
    return error;
  }

  [[nodiscard]] int update(uint32_t index, iovec buffer) const {
    linux_abi::UringUpdate change{};
    change.first = index;
    change.buffers = address_of(&buffer);
    change.count = 1;
    return std::min(0, sys::status(SYS_io_uring_register, ring_, linux_abi::kUringUpdateTable,
                                   &change, sizeof(change)));
  }

  // The kernel holds a ring's uring_lock while it pins, which stops that ring's other
  // registrations and its submissions. So the buffer is pinned in a ring of its own, and then
  // cloned. Closing that ring interrupts a system call of its thread, which must therefore be ours.
  [[nodiscard]] bool pin_elsewhere(uint32_t index, iovec buffer) const {
    linux_abi::UringParameters parameters{};
    const Descriptor own(sys::status(SYS_io_uring_setup, 1, &parameters));
    if (sys::status(SYS_io_uring_register, own.get(), linux_abi::kUringRegisterBuffers, &buffer,
                    1) != 0) {
      return false;
    }
    linux_abi::UringClone clone{};
    clone.source = static_cast<uint32_t>(own.get());
    clone.flags = linux_abi::kUringCloneReplaces;
    clone.target_index = index;
    clone.count = 1;
    const int error =
        sys::status(SYS_io_uring_register, ring_, linux_abi::kUringCloneBuffers, &clone, 1);
    // Closing alone would keep the pages pinned for a while longer.
    sys::call(SYS_io_uring_register, own.get(), linux_abi::kUringUnregisterBuffers, nullptr, 0);
    return error == 0;
  }

  void give_back(uint32_t index) {
    const std::lock_guard guard(lock_);
    free_[returned_++ % kBuffers] = static_cast<uint16_t>(index);
  }

  int ring_;
  std::atomic<int> trial_{0};
  bool is_limited_ = pin_budget::enforced_memlock() != SIZE_MAX;
  bool unpins_late_ = !sys::kernel_is_at_least(6, 4);
  // From Linux 6.13 to 6.18, a clone may succeed and lose the table's later buffers.
  bool can_clone_ = sys::kernel_is_at_least(6, 19);
  Lock<LockRank::kLeaf> lock_;
  // A queue, so that an index that is used too late fails for as long as possible.
  std::array<uint16_t, kBuffers> free_{};
  std::array<size_t, kBuffers> counted_{};  // each belongs to the holder of its index
  size_t taken_ = 0;
  size_t returned_ = 0;
};

BufferTable& table_of(void* context) { return *static_cast<BufferTable*>(context); }

}  // namespace

int Device::use_io_uring(int descriptor) {
  if (descriptor < 0) return -EBADF;
  ring = descriptor;
  std::unique_ptr<BufferTable> table(new (std::nothrow) BufferTable(ring));
  if (table == nullptr) return -ENOMEM;
  if (const int error = table->create()) return error;
  max_regions = kBuffers;
  max_region_bytes = kLargestBuffer;
  takes_no_lock = true;
  serves_one_thread = table->serves_one_thread();
  unpins_late = table->unpins_late();
  counted_bytes = [](void* context, const pinwatch_key& key) {
    return table_of(context).counted_bytes(key.lkey);
  };
  backend = {sizeof(pinwatch_backend),
             table.release(),
             [](void* context, pinwatch_region* region) { return table_of(context).add(*region); },
             [](void* context, const pinwatch_region* region) {
               return table_of(context).remove(*region);
             },
             nullptr,
             nullptr,
             0};
  close_backend = [](void* context) {
    table_of(context).destroy();
    delete &table_of(context);
  };
  return 0;
}

}  // namespace pinwatch::cache
