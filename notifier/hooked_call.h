// The notifier as hooks use it. Except for the last two, which end threads, all of this is safe
// inside an allocator or a signal handler, and before any constructor has run. None of it changes
// errno.
#pragma once

#include "base/checks.h"
#include "base/export.h"
#include "base/page_set.h"
#include "notifier/in_flight_unmaps.h"
#include "notifier/pause.h"
#include "notifier/registered_mappings.h"
#include "trace/trace.h"

namespace pinwatch::notifier {

// Holds every watched page. It is exported so that a hook needs no call to look.
PINWATCH_EXPORT extern const PageSet& watched_pages;

// Holds the pages on which glibc's free must be reported, and so must an unmap.
PINWATCH_EXPORT extern const PageSet& followed_pages;

PINWATCH_EXPORT extern const RegisteredMappings& registered_mappings;

PINWATCH_EXPORT extern const std::atomic<bool>& confirmations_wanted;

// Lives from before a call that may unmap or discard pages until after it. Meanwhile its scope is
// an in-flight unmap, and a miss there waits before it arms a watch.
class HookedCall : Immovable {
 public:
  PINWATCH_EXPORT explicit HookedCall(Range scope);
  PINWATCH_EXPORT ~HookedCall();

  // Before the call: reports what it may change, within the scope.
  // `caller` is the address that a discard returns to, if that is known.
  void expect(Range pages, uint32_t cause, const void* caller = nullptr) {
    if (scope_.empty()) return;
    if (registered_mappings.may_touch(pages)) pause_kernel_events(pages, cause, caller);
    if (watched_pages.overlaps(pages) || followed_pages.overlaps(pages)) {
      post_expected(pages, cause);
    }
  }
  PINWATCH_EXPORT void expect_in_file(FileId file, Range offsets);

  // After the call: reports what it did change.
  void confirm(Range pages, uint32_t cause, bool certain = true) {
    if (pause_.is_on() || trace::active() || confirmations_wanted.load(std::memory_order_relaxed)) {
      post_confirmed(pages, cause, certain);
    }
  }

  // Whether an outer hook is reporting the same change.
  [[nodiscard]] bool is_nested() const { return nested_; }

  // Before an mremap of the scope, and before expect().
  PINWATCH_EXPORT void prepare_remap(bool to_fixed_address);

  // For a move that leaves the old mapping in place.
  PINWATCH_EXPORT void resume_kernel_events();
  // The mapping has been resized in place. Its new end is recorded while the call is still in
  // flight, or another thread could unregister it up to the old end, and so split it.
  PINWATCH_EXPORT void note_resized(Range pages) const;

  // Leaves the scope to a userfaultfd of the program's own. False if ours was not in the way.
  PINWATCH_EXPORT bool leave_to_the_program();

  // Whether expect_in_file() has any watch to notify.
  PINWATCH_EXPORT static bool files_are_watched();

 private:
  PINWATCH_EXPORT void pause_kernel_events(Range pages, uint32_t cause, const void* caller);
  PINWATCH_EXPORT void post_expected(Range pages, uint32_t cause);
  PINWATCH_EXPORT void post_confirmed(Range pages, uint32_t cause, bool certain);
  const trace::Origin* origin();

  checks::InHook in_hook_;
  Range scope_;
  PerThread<Range>::Scope innermost_;
  InFlightUnmaps::Ticket ticket_ = 0;
  bool nested_ = false;  // one call that passes through two hooks
  whole_mappings::Pause pause_;
  bool posted_ = false;
  bool shown_ = false;
  bool has_origin_ = false;
  trace::Origin origin_;
};

// A call has mapped these pages where nothing was. A valid watch there has missed an unmap.
PINWATCH_EXPORT void invalidate_reused_pages(Range pages);
inline void note_new_pages(Range pages) {
  if (watched_pages.overlaps(pages)) invalidate_reused_pages(pages);
}

// After a call, these register what would have merged with a registered mapping. A new mapping is
// private, anonymous and writable. Changed pages have a new protection or other new flags.
PINWATCH_EXPORT void join_new_mapping(Range pages);
PINWATCH_EXPORT void join_changed_pages(Range pages);
PINWATCH_EXPORT void join_resized_mapping(Range pages);
// Before a call that makes such a new mapping at a known address.
PINWATCH_EXPORT void prepare_new_mapping(Range pages);

// The mappings of these pages are ending, or have new flags if the cause is PINWATCH_REQUESTED.
void note_mapping_change(Range pages, uint32_t cause);

// After mprotect. If it has ended writing, the watches that follow protection are notified. On a
// kernel where it can cost a pinned page, so are all that are cached.
PINWATCH_EXPORT void note_protection_change(Range pages, bool ends_writing);

// These bytes are about to go to glibc's allocator, which may later unmap their pages unseen.
PINWATCH_EXPORT void note_free(Range bytes, bool in_thread_arena);

// Lives around glibc's malloc_trim, which discards free pages unseen.
struct HeapTrim : Immovable {
  PINWATCH_EXPORT HeapTrim();
  PINWATCH_EXPORT ~HeapTrim();
};

// Pages that went inside a call with no hook of its own. This only writes to the trace.
PINWATCH_EXPORT void note_unhooked_unmap(Range pages);

// Whether `call` leads to a HookedCall.
PINWATCH_EXPORT bool reaches_a_hooked_call(void (*call)(const void*), const void* argument);

// Whether `call` leads to note_free() for `bytes`.
PINWATCH_EXPORT bool reaches_note_free(Range bytes, void (*call)(void*));

// unshare and setns refuse a user or mount namespace to a process that has several threads.
//
// While it lives, our threads are gone, if they were all that kept the caller from being the only
// thread. Every watch is invalidated then, because the userfaultfd goes with its reader.
class SingleThread : Immovable {
 public:
  PINWATCH_EXPORT SingleThread();
  PINWATCH_EXPORT ~SingleThread();

  // Whether it has ended any thread.
  [[nodiscard]] bool made_a_difference() const { return ended_; }

 private:
  NoSignals no_signals_;  // first, so that it covers the counting and the restart
  bool ended_ = false;
  bool had_sources_ = false;
};

// Under the same condition, replaces our threads with new ones, which inherit the caller's state.
PINWATCH_EXPORT void renew_threads();

}  // namespace pinwatch::notifier
