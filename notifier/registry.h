#pragma once

#include <mutex>

#include "base/containers/address_filter.h"
#include "base/containers/range_set.h"
#include "base/lock.h"
#include "notifier/backlog.h"
#include "notifier/in_flight_unmaps.h"
#include "notifier/mapping_info.h"
#include "notifier/mode.h"

namespace pinwatch::notifier {

// Every watch of the process, and the one place where changes are applied to them.
//
// Rules for its lock:
// 1. The holder calls no allocator, no backend and no unwinder, unmaps no watched memory, and
//    takes no other lock.
// 2. Hooks and event sources never depend on getting it. The holder may be the very thread that a
//    signal handler interrupted, or one that a collector has suspended. They wait briefly or not at
//    all, and then leave their change in the backlog.
// 3. Whoever locks or unlocks applies the backlog.
class Registry {
 public:
  using Guard = std::unique_lock<Registry>;
  static constexpr sys::Nanos kNoWait = 0;
  static constexpr sys::Nanos kHookTimeout = 20 * sys::kMillisecond;

  // These two are for std::lock_guard. A hook must call try_lock() instead.
  void lock();
  void unlock();
  Guard try_lock(sys::Nanos timeout = kHookTimeout) {
    return lock_for(timeout) ? Guard(*this, std::adopt_lock) : Guard();
  }
  // Returns whether the caller is a signal handler whose own thread holds the lock.
  [[nodiscard]] bool interrupted_its_holder() const { return lock_.is_held_by_this_thread(); }

  // The functions of this group take the lock if they need it, and a hook may call them.
  //
  // Whether a watch on host memory has any of the pages. True also if the lock is not to be had.
  bool may_watch(Range pages);
  [[nodiscard]] bool watches_files() const { return file_watches_.load() != 0; }
  // Applies a change, or leaves it in the backlog. True if the trace showed an invalidation.
  bool post(const Change& change, sys::Nanos timeout = kHookTimeout);
  // The mappings of these pages are ending, or have new flags.
  void forget_mapping(Range pages);
  // A call has just mapped private, writable, anonymous pages, which the next miss may be for.
  void note_newest_mapping(Range pages);
  // The count rises when a mapping is forgotten, and at the end of each hooked call.
  [[nodiscard]] uint64_t mapping_changes() const { return mapping_changes_.load(); }
  void count_mapping_change() { ++mapping_changes_; }

  // This group needs the lock. The first four are the steps of arm(), in their order.
  void insert(Watch& watch, Range range, Range callers_range, trace::Stack registered_at,
              bool on_gpu = false);
  // What is known of the mapping that has all of `pages`.
  std::optional<Mapping> recall(Range pages);
  void insert_in_file_list(Watch& watch, const MappingInfo& memory);
  enum class Extra : uint8_t { kCovered, kUnseen, kRefused };
  [[nodiscard]] Extra check_extra_pages(const Watch& watch, Range callers_pages) const;
  void erase(Watch& watch);
  // `changes` is what mapping_changes() was before the kernel was asked.
  void remember(const MappingInfo& memory, uint64_t changes);
  RangeMap<Mapping>& known_mappings() { return known_; }
  [[nodiscard]] const IntervalTree<Watch>& watches() const { return watches_; }
  // Notifies one watch, whatever the change would reach. True if the trace showed it.
  static bool invalidate(Watch& watch, const Change& change);

  InFlightUnmaps in_flight;
  // Null, or the kernel source's function that learns of each of its reports under the lock.
  std::atomic<void (*)(const Change& change)> note_kernel_event{nullptr};

 private:
  bool lock_for(sys::Nanos timeout);
  bool apply(const Change& change);
  bool apply_to_file(const Change& change);
  void note_raw_call(const Watch& watch, const Change& change);
  static bool reaches(const Change& change, const Watch& watch);

  // A hook adds to it and then looks at the known mappings, and remember() does the opposite.
  alignas(64) std::atomic<uint64_t> mapping_changes_{0};
  std::atomic<bool> must_forget_mappings_{false};  // a hook has not got the lock to forget one

  alignas(64) Lock<LockRank::kRegistry> lock_;
  std::atomic<bool> holder_is_stuck_{false};  // a hook has waited in vain
  IntervalTree<Watch> watches_;
  List<Watch, &Watch::file_link_> in_files_;
  std::atomic<size_t> file_watches_{0};  // insert_in_file_list() pairs with watches_files()
  // So that a miss need not ask the kernel again. Whatever ends one of these mappings is reported:
  // by
  // userfaultfd, with which all of it was registered at the time, or without that by the hooks.
  RangeMap<Mapping> known_;
  Range newest_mapping_;
  uint64_t changes_at_newest_ = 0;
  bool saw_raw_discard_ = false;
  // The kernel reports a discard before it drops the pages, and never says when it has. Until a
  // caller asks for such a page again, pinning it could pin the old one.
  RangeSet discarding_;
  Backlog backlog_;
  AddressFilter<2 << 20, 4096> watched_;
};

// Has no constructor, so hooks work before any has run. A child's registry starts empty.
[[gnu::visibility("hidden")]] extern ForkWiped<Registry> registry;

}  // namespace pinwatch::notifier
