// Where a thread records its leases, so that taking and releasing one writes nothing shared.
#pragma once

#include <pinwatch/pinwatch.h>

#include <array>
#include <atomic>
#include <span>

#include "base/containers/per_thread.h"
#include "base/containers/thread_records.h"
#include "base/hot_atomics.h"
#include "runtime/fork_pins.h"

namespace pinwatch::cache {

class Slot {
 public:
  // Pairs with the store in release(), which may be another thread's.
  [[nodiscard]] bool is_free() const { return hot::equals(value_, kFree); }

  // Keeps the region from being reclaimed while the thread checks it.
  void reserve(const pinwatch_region* region) {
    value_.store(address_of(region), std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // pairs with the barrier in Leases
  }

  void confirm() { hot::set_top_bit(value_); }

  // pinwatch.h has these steps inline, so they and the two words are part of the ABI.
  void release() {
    value_.store(kFree, std::memory_order_release);       // pairs with the load in contents()
    std::atomic_signal_fence(std::memory_order_seq_cst);  // pairs with the barrier in Leases
    if (!hot::equals(wake_request_, kNoRequest)) [[unlikely]] {
      finish_release();
    }
  }

  // The end of a release for which a wake-up was requested, or that must look for a fork.
  void finish_release();

  struct Contents {
    pinwatch_region* region;  // null if free; may be any cache's, a closed one's or a blank
    bool reserved;            // and not confirmed
  };
  [[nodiscard]] Contents contents() const {
    const uintptr_t value = value_.load(std::memory_order_acquire);
    return {pointer_to<pinwatch_region>(value & ~(kFree | hot::kTopBit)), value < hot::kTopBit};
  }

  // Makes the next release wake the worker. Returns false if that was requested already.
  bool request_wake_up() {
    return wake_request_.load() != kWakeRequested &&
           wake_request_.exchange(kWakeRequested) != kWakeRequested;
  }

  void prepare() {
    wake_request_.store(usual_request(), std::memory_order_relaxed);
    value_.store(kFree, std::memory_order_relaxed);
  }

 private:
  // Zero is a slot that is not prepared, or that fork has wiped. It is never taken.
  static constexpr uint64_t kFree = 1;
  static constexpr uint64_t kNoRequest = 1;
  static constexpr uint64_t kWakeRequested = 2;
  static constexpr uint64_t kLookForAFork = 3;
  static uint64_t usual_request() {
    return fork_pins::heap_survives_extra_pins() ? kNoRequest : kLookForAFork;
  }

  hot::Word value_{0};         // release() pairs with contents() and is_free()
  hot::Word wake_request_{0};  // request_wake_up() pairs with release(), through a membarrier
};

// A thread's slots are a ring. A hit takes the slot of the last hit if that is free again, and
// otherwise the next one. So a lease costs the same however many are held, as long as the next slot
// is nearly always free. The ring grows by a segment when it is not, and shrinks when most of it is
// unused. Segments stay mapped, and each ends in a slot that is never free.
//
// Only the owner calls its functions, except for the last three.
class ThreadSlots {
 public:
  // Each open cache has a counter. Those beyond that number share the last, which nobody reads.
  static constexpr size_t kCounters = 256;

  // Makes latest() a free slot, if it is one or the next is.
  [[gnu::always_inline]] bool step_to_free() {
    Slot* const slot = &latest();
    if (slot->is_free()) return true;
    if (!slot[1].is_free()) [[unlikely]] {
      return false;
    }
    latest_.store(slot + 1, std::memory_order_release);
    return true;
  }
  [[nodiscard]] Slot& latest() const { return *latest_.load(std::memory_order_relaxed); }

  // Null if the ring is full and cannot grow.
  Slot* any_free();
  // Frees the slot of a hit that has failed after its reservation.
  void cancel_reservation() const;
  void shrink();
  void prepare();
  void thread_ends();

  // Where the ring stood at a cache's last scan. A later lease is in that slot or further on.
  struct Position {
    uint64_t jumps = 0;
    Slot* slot = nullptr;
  };

  // Visits the slots that are not free, and returns the number of all.
  template <class Visit>
  size_t for_each(Visit visit) {
    const size_t segments = held_segments_.load();
    for (size_t index = 0; index < segments; ++index) visit_taken(segment(index), visit);
    return slots_in(segments);
  }

  // The same, but unless `all` is set it may leave out the leases that are older than `position`,
  // which it then updates.
  template <class Visit>
  size_t for_each_since(Position& position, bool all, Visit visit) {
    const uint64_t jumps = jumps_.load();
    Slot* const last = latest_.load();
    const bool is_steady = jumps % 2 == 0 && jumps_.load() == jumps;
    const Position before = std::exchange(position, is_steady ? Position{jumps, last} : Position{});
    if (all || !is_steady || before.slot == nullptr || before.jumps != jumps) {
      return for_each(visit);
    }
    const std::span<Slot> newer(before.slot, last + 1);
    visit_taken(newer, visit);
    return newer.size();
  }

  // For each cache, under its lock.
  Position& position_of(size_t counter) { return positions_[counter]; }

 private:
  // The first two are in the record. The third is a page, and each further one is twice the last.
  static constexpr std::array<size_t, 2> kInlineSizes{8, 96};
  static constexpr size_t kSegments = 16;

  static constexpr size_t size_of(size_t index) {
    return index < kInlineSizes.size() ? kInlineSizes[index] : size_t{64} << index;
  }
  static size_t slots_in(size_t segments);
  std::span<Slot> segment(size_t index) { return {segments_[index], size_of(index) - 1}; }

  template <class Visit>
  static void visit_taken(std::span<Slot> slots, Visit& visit) {
    for (Slot& slot : slots) {
      if (!slot.is_free()) visit(slot);
    }
  }

  bool grow();
  void enter(size_t index);
  void end_lap();

  std::atomic<Slot*> latest_{nullptr};  // its stores pair with for_each_since()

 public:
  std::array<hot::Word, kCounters> hits{};

 private:
  size_t current_ = 0;        // the segment that `latest_` lies in
  size_t ring_segments_ = 0;  // those that new leases go to
  size_t laps_ = 0;
  size_t waste_ = 0;     // what searching has cost in this lap, in slots looked at
  size_t refusals_ = 0;  // how many calls of any_free() are still to fail without a search
  // Those that may hold a lease. Its store in grow() pairs with for_each(), for `segments_`.
  std::atomic<size_t> held_segments_{0};
  // Odd while enter() moves `latest_` other than forwards, and pairs with for_each_since().
  std::atomic<uint64_t> jumps_{0};
  std::array<Slot*, kSegments> segments_{};
  alignas(64) std::array<Slot, kInlineSizes[0] + kInlineSizes[1]> inline_slots_;
  std::array<Position, kCounters> positions_{};
};

using SlotRecords = ThreadRecords<ThreadSlots>;

// Lets a hit find its thread's slots with no call. A thread whose entry another has taken uses a
// pthread key instead, and its hits are slower.
struct SlotDirectory {
  struct Entry {
    hot::Word thread{0};  // claims the entry; pairs with the store in thread_ends()
    ThreadSlots* slots = nullptr;
  };

  // Threads' descriptors lie an odd number of the largest pages apart as a rule: a stack and its
  // guard, which on AArch64 has 64 KiB whatever the page size.
  [[gnu::always_inline]] Entry& own_entry() {
    return entries[this_thread() / kLargestPageSize % entries.size()];
  }

  std::array<Entry, 4096> entries{};
  std::atomic<size_t> users{0};  // relaxed; the threads that have slots, with an entry or not
};
[[gnu::visibility("hidden")]] extern ForkWiped<SlotDirectory> slot_directory;

// Null before the thread's first hit, and in the child of a fork.
ThreadSlots* own_slots();
// Null if there is no memory or no pthread key.
ThreadSlots* claim_own_slots();

SlotRecords::Record* first_thread();

}  // namespace pinwatch::cache
