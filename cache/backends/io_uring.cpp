// Fixed buffers, in a sparse table of the caller's ring. That takes three calls on its descriptor,
// so it works whichever library made the ring.
#include <sys/uio.h>

#include <array>
#include <cerrno>
#include <memory>
#include <mutex>
#include <new>
#include <numeric>

#include "base/arena.h"
#include "base/lock.h"
#include "cache/setup.h"

namespace pinwatch::cache {
namespace {

// The kernel's limits.
constexpr size_t kBuffers = 16384;
constexpr size_t kLargestBuffer = size_t{1} << 30;

// Older kernels unpin a removed buffer about a second later, and count it as locked until then.
constexpr sys::Nanos kUnpinDelay = 2 * sys::kSecond;
constinit std::atomic<sys::Nanos> all_unpinned_by{0};  // relaxed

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

  int add(pinwatch_region& region) {
    if (region.length > kLargestBuffer) return -E2BIG;
    {
      const std::lock_guard guard(lock_);
      if (taken_ - returned_ == kBuffers) return -ENOMEM;
      region.lkey = free_[taken_++ % kBuffers];
    }
    const sys::Nanos deadline = all_unpinned_by.load(std::memory_order_relaxed);
    int error = set(region.lkey, {region.address, region.length});
    while (error == -ENOMEM && sys::now() < deadline) {
      sys::sleep_for(20 * sys::kMillisecond);
      error = set(region.lkey, {region.address, region.length});
    }
    if (error != 0) give_back(region.lkey);
    return error;
  }

  int remove(const pinwatch_region& region) {
    const int error = set(region.lkey, {});
    if (error != 0) return error;
    if (unpins_late_) all_unpinned_by.store(sys::now() + kUnpinDelay, std::memory_order_relaxed);
    give_back(region.lkey);
    return 0;
  }

 private:
  [[nodiscard]] int set(uint32_t index, iovec buffer) const {
    linux_abi::UringUpdate update{};
    update.first = index;
    update.buffers = address_of(&buffer);
    update.count = 1;
    return std::min(0, sys::status(SYS_io_uring_register, ring_, linux_abi::kUringUpdateTable,
                                   &update, sizeof(update)));
  }

  void give_back(uint32_t index) {
    const std::lock_guard guard(lock_);
    free_[returned_++ % kBuffers] = static_cast<uint16_t>(index);
  }

  int ring_;
  bool unpins_late_ = !sys::kernel_is_at_least(6, 4);
  Lock<LockRank::kLeaf> lock_;
  // A queue, so that an index that is used too late fails for as long as possible.
  std::array<uint16_t, kBuffers> free_{};
  size_t taken_ = 0;
  size_t returned_ = 0;
};

BufferTable& table_of(void* context) { return *static_cast<BufferTable*>(context); }

}  // namespace

int use_io_uring(int ring, Setup& setup) {
  if (ring < 0) return -EBADF;
  std::unique_ptr<BufferTable> table(new (std::nothrow) BufferTable(ring));
  if (table == nullptr) return -ENOMEM;
  if (const int error = table->create()) return error;
  setup.max_regions = std::min(setup.max_regions, kBuffers);
  setup.max_region_bytes = std::min(setup.max_region_bytes, kLargestBuffer);
  setup.backend = {
      sizeof(pinwatch_backend),
      table.release(),
      [](void* context, pinwatch_region* region) { return table_of(context).add(*region); },
      [](void* context, const pinwatch_region* region) {
        return table_of(context).remove(*region);
      },
      nullptr,
      nullptr,
      0};
  setup.close_backend = [](void* context) {
    table_of(context).destroy();
    delete &table_of(context);
  };
  return 0;
}

}  // namespace pinwatch::cache
