// The notifier as hooks use it. All of this is safe inside an allocator or a signal handler, and
// before any constructor has run. None of it changes errno.
#pragma once

#include <cstdint>

#include "base/export.h"
#include "base/page_set.h"
#include "notifier/announcements.h"
#include "notifier/change.h"
#include "notifier/trace.h"

namespace pinwatch::notifier {

// Holds every watched page. It is exported so that a hook needs no call to look.
PINWATCH_EXPORT extern const PageSet& watched_pages;

PINWATCH_EXPORT extern const std::atomic<bool>& confirmations_wanted;

// Lives from before a call that may release pages until after it. Meanwhile no watch of its scope
// is armed.
class PINWATCH_EXPORT Release {
 public:
  static constexpr Range kFiles = Announcements::kFiles;

  explicit Release(Range scope);
  ~Release();
  Release(const Release&) = delete;
  Release& operator=(const Release&) = delete;

  // Before the call: what it may change, within the scope.
  void expect(Range pages, uint32_t cause) {
    if (!scope_.empty() && watched_pages.overlaps(pages)) post_expected(pages, cause);
  }
  void expect_in_file(FileId file, Range offsets);

  // After the call: what it did change.
  void confirm(Range pages, uint32_t cause, bool certain = true) {
    if (stopped_ || trace::active() || confirmations_wanted.load(std::memory_order_relaxed)) {
      post_confirmed(pages, cause, certain);
    }
  }

  // Joins the pieces into which our registrations may have split the scope. False if it did
  // nothing.
  bool unsplit();

  // Whether expect_in_file() has anyone to tell.
  static bool files_are_watched();

  // How many the calling thread has begun. It shows whether a call reached a hook.
  static uint32_t count();

 private:
  void post_expected(Range pages, uint32_t cause);
  void post_confirmed(Range pages, uint32_t cause, bool certain);
  const trace::Origin* origin();

  Range scope_;
  Range outer_;  // the scope of the release that this one runs inside
  Announcements::Ticket ticket_ = 0;
  bool nested_ = false;   // one call that passes through two hooks
  bool stopped_ = false;  // kernel events, for part of the scope
  bool gone_ = false;     // the scope is confirmed to be unmapped
  bool posted_ = false;
  bool shown_ = false;
  bool has_origin_ = false;
  trace::Origin origin_;
};

// These bytes are about to go to glibc's allocator, which may later release their pages unseen.
PINWATCH_EXPORT void note_free(Range bytes);

// Pages that went inside a call with no hook of its own. Only the trace is told.
PINWATCH_EXPORT void note_unhooked_release(Range pages);

// Whether `call` leads to note_free() for `bytes`.
PINWATCH_EXPORT bool reaches_note_free(Range bytes, void (*call)(void*));

}  // namespace pinwatch::notifier
