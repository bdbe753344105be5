#pragma once

#include "base/arena.h"
#include "base/interval_tree.h"
#include "base/list.h"
#include "base/lock.h"
#include "base/page_set.h"
#include "notifier/backlog.h"
#include "notifier/survey.h"
#include "notifier/watch.h"

namespace pinwatch::notifier {

// Every watch of the process, and the one place where changes are applied to them.
//
// Rules for its lock:
// 1. The holder calls no allocator, no backend and no unwinder, releases no watched memory, and
//    takes no other lock.
// 2. Hooks and the reader never depend on getting it. The holder may be the very thread that a
//    signal handler interrupted, or one that a collector has suspended. They wait briefly or not at
//    all, and then leave their change in the backlog.
// 3. Whoever locks or unlocks applies the backlog.
class Registry {
 public:
  static constexpr sys::Nanos kNoPatience = 0;
  static constexpr sys::Nanos kHookPatience = 20 * sys::kMillisecond;

  // For std::lock_guard. Not for hooks.
  void lock();
  void unlock();

  // Whether this is a signal handler whose thread may hold the lock.
  static bool interrupted_its_holder();

  // These two take no lock. Every page of a listed watch is in the set.
  [[nodiscard]] constexpr const PageSet& watched_pages() const { return watched_; }
  [[nodiscard]] bool watches_files() const { return file_watches_.load() != 0; }

  // Applies a change, or leaves it in the backlog. True if the trace showed an invalidation.
  bool post(const Change& change, sys::Nanos patience = kHookPatience);

  // For a hook, inside its announcement. Stopping saves the call a trip through the reader, and
  // returns whether there was anything to stop. Resuming is for a call that failed.
  bool stop_kernel_events(Range pages);
  void resume_kernel_events(Range pages);

  // The steps of arm(), in their order.
  bool list(Watch& watch, Range range, const trace::Stack* registered_at);
  bool forget_changes(Watch& watch);
  void list_file(Watch& watch, const Survey& memory);
  void note_registered(Watch& watch);
  enum class Extra : uint8_t { kNone, kUnseen, kRefused };
  Extra trust(Watch& watch, Range handed, bool always_doubtful);

  // Returns whether its pages are still registered with userfaultfd, as part of whole mappings.
  bool unlist(Watch& watch);
  // Unregisters these whole mappings, unless a watch needs them.
  void release_mappings(Range pages);

  [[nodiscard]] size_t registered_watches() const { return registered_watches_.load(); }

  // These take no lock.
  static bool doubts(const Watch& watch, Range part);
  static bool has_kernel_events(const Watch& watch) { return watch.registered_; }

  void clear_doubt(Watch& watch, Range handed);

 private:
  bool lock_for(sys::Nanos patience);
  void apply_backlog();
  bool apply(const Change& change);
  bool apply(Watch& watch, Change change);
  bool doubt(Watch& watch, Range part);
  static bool unexplained(const Watch& watch, Range part);
  template <class Visit>
  void for_each_registered_part(Range pages, Visit visit);

  Lock lock_;
  Backlog backlog_;
  Arena arena_;
  IntervalTree<Watch> watches_;
  List<Watch, &Watch::file_link_> in_files_;
  std::atomic<size_t> file_watches_{0};
  std::atomic<size_t> registered_watches_{0};
  PageSet watched_;
  // The kernel reports a discard before it drops the pages, and never says when it has. Until such
  // a page is handed over again, pinning it could catch the old one.
  PageSet discarding_;
  bool discards_unknown_ = false;
};

}  // namespace pinwatch::notifier
