// Where a thread records its leases, so that taking and releasing one writes nothing shared.
//
// A hit stores the region in a slot and then reads the region's state. A reclaimer marks the region
// invalid, runs a membarrier and then reads the slots. So one of them sees the other, and only the
// reclaimer pays for it.
#pragma once

#include <array>
#include <atomic>
#include <span>

#include "base/hot_atomics.h"
#include "base/per_thread.h"
#include "base/thread_records.h"
#include "cache/region.h"

namespace pinwatch::cache {

class Slot {
 public:
  // Pairs with the store in release(), which may be another thread's.
  [[nodiscard]] bool is_free() const { return hot::equals(value_, kFree); }

  // Keeps the region from being reclaimed while the thread checks it.
  void reserve(const pinwatch_region* region) {
    value_.store(address_of(region), std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // pairs with barrier_if_needed()
  }

  void confirm() { hot::set_top_bit(value_); }

  // pinwatch.h has these steps inline, so they and the two words are part of the ABI.
  void release() {
    value_.store(kFree, std::memory_order_release);       // pairs with the load in look()
    std::atomic_signal_fence(std::memory_order_seq_cst);  // pairs with barrier_if_needed()
    if (!hot::equals(wake_request_, kNoRequest)) [[unlikely]] {
      wake_worker();
    }
  }

  // The end of a release for which a wake-up was requested.
  [[gnu::cold]] void wake_worker();

  struct Contents {
    pinwatch_region* region;  // null if free; may be any cache's, a closed one's or a blank
    bool reserved;            // and not confirmed
  };
  [[nodiscard]] Contents look() const {
    const uintptr_t value = value_.load(std::memory_order_acquire);
    return {pointer_to<pinwatch_region>(value & ~(kFree | hot::kTopBit)), value < hot::kTopBit};
  }

  // Makes the next release wake the worker. Returns false if that was requested already.
  bool request_wake_up() { return wake_request_.exchange(kWakeRequested) != kWakeRequested; }

  void prepare() {
    wake_request_.store(kNoRequest, std::memory_order_relaxed);
    value_.store(kFree, std::memory_order_relaxed);
  }

 private:
  // Zero is a slot that is not prepared, or that fork has wiped. It is never taken.
  static constexpr uint64_t kFree = 1;
  static constexpr uint64_t kNoRequest = 1;
  static constexpr uint64_t kWakeRequested = 2;

  hot::Word value_{0};         // release() pairs with look() and is_free()
  hot::Word wake_request_{0};  // request_wake_up() pairs with release(), through a membarrier
};

struct ThreadSlots {
  // Each open cache has a counter. Those beyond that number share the last, which nobody reads.
  static constexpr size_t kCounters = 256;

  std::array<Slot, 120> slots;
  std::array<hot::Word, kCounters> hits{};
  size_t next = 0;                 // the slot to try when the first is taken
  std::atomic<size_t> used{0};     // prepared slots; find_free_slot() pairs with for_each_slot()
  std::atomic<bool> alone{false};  // relaxed; no other thread takes leases

  void thread_ends() const;
};

using SlotRecords = ThreadRecords<ThreadSlots>;

// Lets a hit find its thread's slots with no call. A thread whose entry another has taken uses a
// pthread key instead, and its hits are slower.
struct SlotDirectory {
  struct Entry {
    hot::Word thread{0};  // claims the entry; pairs with the store in thread_ends()
    ThreadSlots* slots = nullptr;
  };

  // Threads' descriptors lie an odd number of pages apart as a rule: a stack and its guard page.
  [[gnu::always_inline]] Entry& own_entry() {
    return entries[(this_thread() >> kUnitShift) % entries.size()];
  }

  std::array<Entry, 4096> entries{};
};
[[gnu::visibility("hidden")]] extern ForkWiped<SlotDirectory> slot_directory;

// They are all unprepared before the thread's first hit, and in the child of a fork.
ThreadSlots& own_slots();

// Null if all are taken or there is no memory.
Slot* find_free_slot();

SlotRecords::Record* first_thread();

template <class Visit>
void for_each_slot(Visit visit) {
  for (SlotRecords::Record* thread = first_thread(); thread != nullptr;
       thread = thread->next_in_stack) {
    for (Slot& slot : std::span(thread->slots).first(thread->used.load())) visit(slot);
  }
}

// Asks for membarrier. Without it, a slow-path flag makes each hit take a fence.
void prepare_barrier();
inline bool has_membarrier() { return !slow_path.has(SlowPathFlags::kNoMembarrier); }

// The leases on the regions of one cache. A hit's lease is in a slot of its thread. Any other, such
// as that of a miss, is counted in its region. Only the first two functions need no lock of the
// cache's.
class Leases {
 public:
  enum class Scan : uint8_t {
    kPlain,
    kExact,      // waits for hits that are only checking a retired region
    kWakeOnAny,  // makes the release of any lease wake the worker
  };

  [[gnu::always_inline]] void finish_hit(ThreadSlots& thread, Slot& slot, const Region& region,
                                         pinwatch_lease& lease) const {
    slot.confirm();
    lease.region = &region;
    lease.opaque[0] = address_of(&slot);
    hot::increment(thread.hits[counter_]);
  }
  [[nodiscard]] uint64_t hits_of(const ThreadSlots& thread) const {
    return thread.hits[counter_].load(std::memory_order_relaxed);
  }

  // `regions` is the arena that the cache's regions come from.
  explicit Leases(const Arena& regions);
  void close() const;
  [[nodiscard]] uint64_t hits() const;
  [[nodiscard]] bool any() const;

  // These return whether it was the region's first counted lease, or its last.
  bool add_counted(Region& region);
  bool remove_counted(Region& region);

  // Finds the regions that are in slots, for in_slot(). Returns the pinned bytes of those that are
  // indexed and have no counted lease. Releasing a retired one will wake the worker.
  size_t scan(Scan how = Scan::kPlain);
  [[nodiscard]] bool in_slot(const Region& region) const { return region.seen_in_slot == scans_; }

  // After a region was retired, or a wake-up was requested, a scan is right only behind a barrier.
  void note_retired() { needs_barrier_ = true; }
  [[nodiscard]] bool needs_barrier() const { return needs_barrier_; }
  void barrier_if_needed();

 private:
  alignas(64) size_t counter_ = 0;  // an index into ThreadSlots::hits
  alignas(64) const Arena& regions_;
  uint64_t hits_at_open_ = 0;
  uint64_t scans_ = 0;
  size_t counted_ = 0;
  bool needs_barrier_ = false;
};

}  // namespace pinwatch::cache
