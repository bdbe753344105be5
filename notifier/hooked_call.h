// The notifier as hooks use it. Except for the last two, which end threads, all of this is safe
// inside an allocator or a signal handler, and before any constructor has run. None of it changes
// errno.
#pragma once

#include "base/checks.h"
#include "notifier/change.h"
#include "notifier/in_flight_unmaps.h"
#include "notifier/userfaultfd/pause.h"
#include "trace/trace.h"

namespace pinwatch::notifier {

// Lives from before a call that may unmap or discard pages until after it. Meanwhile its scope is
// an in-flight unmap, and a miss there waits before it arms a watch.
class HookedCall : Immovable {
 public:
  explicit HookedCall(Range scope, const char* name = nullptr);
  ~HookedCall();

  // Before the call: reports what it may change, within the scope.
  void expect(Range pages, uint32_t cause);
  void expect_in_file(FileId file, Range offsets);

  // After the call: reports what it did change.
  void confirm(Range pages, uint32_t cause, bool certain = true);

  // For a move that leaves the old mapping in place.
  void resume_kernel_events() { pause_.resume(); }
  // The mapping has been resized in place. Its new end is recorded while the call is still in
  // flight, or another thread could unregister it up to the old end, and so split it.
  void note_resized(Range pages) { pause_.note_resized(pages); }

  // For a call that our userfaultfd makes fail. This unregisters the scope, whatever the record
  // says, and notifies the watches that expect() has not. False if ours cannot be in the way.
  bool unregister_scope();

  // Whether expect_in_file() has any watch to notify.
  static bool files_are_watched();

 private:
  void post_expected(Range pages, uint32_t cause);
  trace::Origin origin();

  checks::InHook in_hook_;
  Range scope_;
  const char* name_;
  InFlightUnmaps::Ticket ticket_ = 0;
  whole_mappings::Pause pause_;
  bool posted_ = false;
  bool shown_ = false;
  trace::Origin origin_{};
};

// A call has mapped these pages where nothing was. A valid watch there has missed an unmap.
void note_new_pages(Range pages);

// After mprotect. If it has ended writing, the watches that follow protection are notified. On a
// kernel where it can cost a pinned page, so are all that are cached.
void note_protection_change(Range pages, bool ends_writing);

// unshare and setns refuse a user or mount namespace to a process that has several threads.
//
// While it lives, our threads are gone, if they were all that kept the caller from being the only
// thread. Every watch is invalidated then, because the userfaultfd goes with its reader.
class SingleThread : Immovable {
 public:
  SingleThread();
  ~SingleThread();

 private:
  NoSignals no_signals_;  // first, so that it covers the counting and the restart
  bool ended_ = false;
  uint32_t paused_ = 0;
};

}  // namespace pinwatch::notifier
