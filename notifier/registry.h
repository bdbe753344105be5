#pragma once

#include <memory>
#include <mutex>

#include "base/lock.h"
#include "base/page_set.h"
#include "base/per_thread.h"
#include "notifier/backlog.h"
#include "notifier/glibc_heaps.h"
#include "notifier/gpu_watches.h"
#include "notifier/mapping_info.h"
#include "notifier/registered_mappings.h"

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

  // These three take no lock. Every page of an inserted watch is in the set.
  [[nodiscard]] constexpr const PageSet& watched_pages() const { return watched_; }
  // The pages on which glibc's free must be reported.
  [[nodiscard]] constexpr const PageSet& followed_pages() const { return followed_; }
  [[nodiscard]] bool watches_files() const { return file_watches_.load() != 0; }

  // Applies a change, or leaves it in the backlog. True if the trace showed an invalidation.
  bool post(const Change& change, sys::Nanos timeout = kHookTimeout);

  // Returns the record of registered mappings, with the lock held, or null after the timeout.
  auto try_lock_mappings(sys::Nanos timeout = kHookTimeout) {
    const auto unlocks = [this](RegisteredMappings*) { unlock(); };
    return std::unique_ptr<RegisteredMappings, decltype(unlocks)>(
        lock_for(timeout) ? &registered_ : nullptr, unlocks);
  }
  [[nodiscard]] constexpr const RegisteredMappings& registered_mappings() const {
    return registered_;
  }

  // The steps of arm(), in their order.
  bool insert(Watch& watch, Range range, const trace::Stack* registered_at);
  bool forget_changes(Watch& watch);
  void insert_in_file_list(Watch& watch, const MappingInfo& memory);
  void note_holes(Watch& watch);
  // `mappings` is empty unless the source was given whole ones. Returns whether it had them before.
  bool note_source(Watch& watch, Source& source, Range mappings, bool anonymous);
  // `source` is null if the id is that of an outer watch.
  void note_mark(Watch& watch, MarkId id, Source* source);
  enum class Extra : uint8_t { kNone, kUnseen, kRefused };
  Extra check_extra_pages(Watch& watch, Range callers_range, bool always_revalidate,
                          bool outlives_free);

  // For gpu::arm(), in place of all those steps.
  void insert_on_gpu(Watch& watch, Range range, const trace::Stack* registered_at);
  // It needs the lock, unless a function says otherwise.
  GpuWatches& gpu() { return gpu_; }

  // Returns whether the caller has to unregister whole mappings that were registered for the watch.
  bool erase(Watch& watch, bool may_leave_them = false);
  // The run of registered pages at an address, or an empty range if a watch needs any of it.
  Range unwatched_run_at(uintptr_t address);
  // The run of registered pages at an address that is not anonymous memory, or an empty range.
  Range run_with_file_at(uintptr_t address);
  // Unregisters `mappings`, whole mappings of such a run, unless that has changed meanwhile.
  // The run is empty for mappings that the record lacks.
  bool unregister(Range run, Range mappings);

  // These take no lock.
  static bool needs_revalidation(const Watch& watch, Range part);
  static Source* source_of(const Watch& watch) { return watch.source_; }
  static MarkId mark_id_of(const Watch& watch) { return watch.mark_id_; }

  static bool always_needs_revalidation(const Watch& watch) {
    return (watch.flags() & Watch::kAlwaysRevalidate) != 0;
  }
  // Whether a need for revalidation only asks the next user of the pages to call
  // mark_revalidated().
  static bool needs_no_probe(const Watch& watch) {
    return watch.frees_ == Watch::Frees::kAtTheTop || watch.mark_id_ != kNoMark;
  }

  void mark_revalidated(Watch& watch, Range callers_range);

  void find_heaps();
  // Around malloc_trim, which discards the free pages all over each heap.
  void begin_trim() { ++trims_; }
  void end_trim() { --trims_; }

 private:
  friend class GpuWatches;
  using Frees = Watch::Frees;

  void begin_watch(Watch& watch, Range range, const trace::Stack* registered_at);
  void drop_notes(Watch& watch);
  bool lock_for(sys::Nanos timeout);
  void apply_backlog();
  bool apply(const Change& change, bool is_late = false);
  bool apply(Watch& watch, Change change);
  bool apply_to_file(const Change& change);
  void record_kernel_event(const Change& change, bool shown);
  static bool invalidate(Watch& watch, const Change& change);
  void note_raw_call(const Watch& watch, const Change& change);
  static bool was_usable_without_probe(const Watch& watch, Range part);
  static bool reaches(const Change& change, const Watch& watch);

  // frees.cpp
  void choose_frees(Watch& watch, Range callers_range, bool outlives_free);
  void learn_heap_of(Range block);
  void stop_following(Range pages);
  bool note_allocated(Range bytes);
  bool forget_allocated(const Change& change, bool is_late);
  bool survives_free(Watch& watch, const Change& change);
  bool note_maybe_free(Range pages);
  bool invalidate_freed_pages(const Change& change);
  bool mark_for_revalidation(Watch& watch, Range part);

  Lock<LockRank::kRegistry> lock_;
  PerThread<bool> near_lock_;  // from before a thread tries for the lock until it has let go
  Backlog backlog_;
  Arena arena_;
  IntervalTree<Watch> watches_;
  GpuWatches gpu_;
  List<Watch, &Watch::file_link_> in_files_;
  std::atomic<size_t> file_watches_{0};  // insert_in_file_list() pairs with watches_files()
  RegisteredMappings registered_;
  PageSet watched_;
  PageSet followed_;
  GlibcHeaps heaps_;
  // Bytes in lasting heaps that a caller has asked for and not freed since. Only watches that have
  // no source need them.
  RangeSet allocated_;
  RangeSet maybe_free_;  // has every page that those watches may have outside `allocated_`
  std::atomic<uint32_t> trims_{0};  // begin_trim() pairs with its readers, through the lock
  bool saw_raw_discard_ = false;
  // The kernel reports a discard before it drops the pages, and never says when it has. Until a
  // caller asks for such a page again, pinning it could pin the old one.
  PageSet discarding_;
  bool discards_unknown_ = false;
};

}  // namespace pinwatch::notifier
