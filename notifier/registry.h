#pragma once

#include <memory>
#include <mutex>

#include "base/containers/address_filter.h"
#include "base/containers/per_thread.h"
#include "base/lock.h"
#include "notifier/backlog.h"
#include "notifier/gpu/buffers.h"
#include "notifier/mapping_info.h"
#include "notifier/userfaultfd/registered_mappings.h"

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
  static constexpr sys::Nanos kNoWait = 0;
  static constexpr sys::Nanos kHookTimeout = 20 * sys::kMillisecond;

  // These are for std::lock_guard. A hook must not call lock().
  void lock();
  void unlock();

  // Returns whether the caller is a signal handler whose own thread may hold the lock.
  bool interrupted_its_holder() { return near_lock_.find() != nullptr; }

  // Whether an inserted watch has any of the pages. Near a watch it tries the lock, and is true if
  // it does not get that.
  bool may_watch(Range pages, sys::Nanos timeout = kNoWait);

  // These two take no lock.
  [[nodiscard]] bool may_touch_registered(Range pages) const {
    return registered_.may_touch(pages);
  }
  [[nodiscard]] bool watches_files() const { return file_watches_.load() != 0; }

  // Applies a change, or leaves it in the backlog. True if the trace showed an invalidation.
  bool post(const Change& change, sys::Nanos timeout = kHookTimeout);

  // Returns the record of registered mappings, with the lock held, or null after the timeout.
  auto try_lock_mappings(sys::Nanos timeout = kHookTimeout) {
    const auto unlocks = [this](RegisteredMappings*) { unlock(); };
    return std::unique_ptr<RegisteredMappings, decltype(unlocks)>(
        lock_for(timeout) ? &registered_ : nullptr, unlocks);
  }

  // The steps of arm(), in their order.
  void insert(Watch& watch, Range range, trace::Stack registered_at);
  bool forget_changes(Watch& watch);
  void insert_in_file_list(Watch& watch, const MappingInfo& memory);
  void note_holes(Watch& watch);
  // `mappings` is empty unless the source was given whole ones. Returns whether it had them before.
  bool note_source(Watch& watch, Source& source, Range mappings, bool anonymous);
  // `source` is null if the id is that of an outer watch.
  void note_mark(Watch& watch, MarkId id, Source* source);
  enum class Extra : uint8_t { kNone, kUnseen, kRefused };
  Extra check_extra_pages(Watch& watch, Range callers_pages);

  // For gpu::arm(), in place of all those steps.
  void insert_on_gpu(Watch& watch, Range range, trace::Stack registered_at);
  // It needs the lock, unless a function says otherwise.
  GpuWatches& gpu() { return gpu_; }

  // Returns whether the caller has to unregister whole mappings that were registered for the watch.
  bool erase(Watch& watch, bool may_leave_them = false);
  // The run of registered pages at an address, or an empty range if a watch needs any of it.
  Range unwatched_run_at(uintptr_t address);
  // Unregisters `mappings`, whole mappings of such a run, unless that has changed meanwhile.
  void unregister(Range run, Range mappings);

  // These take no lock.
  static Source* source_of(const Watch& watch) { return watch.source_; }
  static MarkId mark_id_of(const Watch& watch) { return watch.mark_id_; }

 private:
  friend class GpuWatches;

  static void begin_watch(Watch& watch, Range range, trace::Stack registered_at);
  bool lock_for(sys::Nanos timeout);
  bool apply(const Change& change);
  bool apply(Watch& watch, const Change& change);
  bool apply_to_file(const Change& change);
  void record_kernel_event(const Change& change, bool shown);
  static bool invalidate(Watch& watch, const Change& change);
  void note_raw_call(const Watch& watch, const Change& change);
  static bool reaches(const Change& change, const Watch& watch);

  Lock<LockRank::kRegistry> lock_;
  PerThread<bool> near_lock_;  // from before a thread tries for the lock until it has let go
  std::atomic<bool> holder_is_stuck_{false};  // a hook has waited in vain; publishes nothing
  Backlog backlog_;
  IntervalTree<Watch> watches_;
  GpuWatches gpu_;
  List<Watch, &Watch::file_link_> in_files_;
  std::atomic<size_t> file_watches_{0};  // insert_in_file_list() pairs with watches_files()
  RegisteredMappings registered_;
  AddressFilter<2 << 20, 4096> watched_;
  bool saw_raw_discard_ = false;
  // The kernel reports a discard before it drops the pages, and never says when it has. Until a
  // caller asks for such a page again, pinning it could pin the old one.
  RangeSet discarding_;
};

}  // namespace pinwatch::notifier
