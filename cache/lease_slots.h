// Where a thread records its leases, so that taking and releasing one writes nothing shared.
//
// A hit stores the region in a slot and then reads the region's state. A reclaimer marks the region
// invalid, calls barrier() and then reads the slots. So one of them sees the other, and only the
// reclaimer pays for it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "base/export.h"
#include "base/thread_records.h"

namespace pinwatch::cache {

class Region;

class Slot {
 public:
  // Pairs with the store in release(), which may be another thread's.
  [[nodiscard]] bool is_free() const { return value_.load(std::memory_order_acquire) == kFree; }

  // Keeps the region from being reclaimed while the thread checks it.
  void reserve(const Region* region) {
    value_.store(address_of(region) + kReserved, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // pairs with barrier()
  }

  void confirm(const Region* region) {
    value_.store(address_of(region), std::memory_order_relaxed);
  }

  [[nodiscard]] bool holds(const Region* region) const {
    return value_.load(std::memory_order_relaxed) == address_of(region);
  }

  void release() {
    value_.store(kFree, std::memory_order_release);       // pairs with the load in look()
    std::atomic_signal_fence(std::memory_order_seq_cst);  // pairs with barrier() after ask()
    if (wanted_.load(std::memory_order_relaxed)) [[unlikely]] {
      answer();
    }
  }

  struct Contents {
    Region* region;  // null if free; may belong to any cache, or to one that has since been closed
    bool reserved;
  };
  [[nodiscard]] Contents look() const {
    const uintptr_t value = value_.load(std::memory_order_acquire);
    return {pointer_to<Region>(value & ~(kFree | kReserved)), (value & kReserved) != 0};
  }

  // Makes the next release wake the janitor. False if that was so already.
  bool ask() { return !wanted_.exchange(true); }

 private:
  // Not zero, so that the wiped slots of a child are never taken.
  static constexpr uintptr_t kFree = 1;
  static constexpr uintptr_t kReserved = 2;

  [[gnu::cold]] void answer();

  std::atomic<uintptr_t> value_{kFree};
  std::atomic<bool> wanted_{false};
};

struct ThreadSlots {
  // Each open cache has a counter. Those beyond that number share the last, which nobody reads.
  static constexpr uint32_t kCounters = 256;

  size_t next = 0;  // the slot to try first
  // All ones while this is the only thread that takes leases. See Cache::kClockStep.
  std::atomic<uint64_t> alone{0};
  std::atomic<uint32_t> used{1};  // the slots beyond were never taken
  std::array<Slot, 120> slots;
  std::array<std::atomic<uint64_t>, kCounters> hits{};

  void thread_ends() const;
};

using SlotRecords = ThreadRecords<ThreadSlots>;

// Null until the thread's first hit. After fork it is wiped, and so has no free slot.
extern PINWATCH_THREAD_LOCAL SlotRecords::Record* own_slots;

// Also makes it own_slots->next. Null if all are taken or there is no memory.
Slot* find_free_slot();

SlotRecords::Record* first_thread();

template <class Visit>
void for_each_slot(Visit visit) {
  for (SlotRecords::Record* thread = first_thread(); thread != nullptr;
       thread = thread->next_record) {
    for (Slot& slot : std::span(thread->slots).first(thread->used.load())) visit(slot);
  }
}

// Asks for membarrier. Without it, the gate makes each hit take a fence.
void prepare_barrier();
void barrier();
bool has_membarrier();

// Counts the hits of one cache, each thread apart.
class HitCounter {
 public:
  void open();
  void close() const;
  [[nodiscard]] uint32_t index() const { return index_; }
  [[nodiscard]] uint64_t total() const;

 private:
  [[nodiscard]] uint64_t sum() const;

  uint32_t index_ = 0;
  uint64_t at_open_ = 0;
};

}  // namespace pinwatch::cache
