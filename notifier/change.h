#pragma once

#include <pinwatch/pinwatch.h>

#include "trace/format.h"

namespace pinwatch::notifier {

// Inodes are compared by their low half: stacked file systems rewrite the high one.
using FileId = uint32_t;
inline constexpr FileId kAnyFile = 0;

// The kernel module's name for a watch.
using MarkId = uint32_t;
inline constexpr MarkId kNoMark = 0;

// How a registration holds its pages.
enum class Paging : uint8_t { kPinned, kPinnedForWriting, kOnDemand };

// One item of the event stream: some pages are lost, or may be.
struct Change {
  enum class Stage : uint8_t {
    kOnly,       // no other event reports this change
    kBefore,     // a hook is about to make the call, which may fail
    kAfter,      // that call has succeeded
    kDuplicate,  // the kernel's report of a call that a hook has reported too
  };

  // Which of the watches in the range are notified.
  enum class Reach : uint8_t {
    kAll,
    kStillValid,           // those that have seen no unmap yet
    kFollowingProtection,  // those whose owner wants to know of mprotect
    kSeenByHooksOnly,      // those that can lose their pages with no kernel event
    kCached,               // those that stand for a registration that can be made again
  };

  Range range;  // addresses, or offsets if in_file
  uint32_t cause = 0;
  uint32_t source = 0;
  Stage stage = Stage::kOnly;
  bool certain = false;  // the pages are gone, not just at risk
  bool in_file = false;
  FileId file = kAnyFile;
  trace::Origin origin{};
  Reach reach = Reach::kAll;
  uintptr_t moved_to = 0;  // in the kernel's report of a move
  // The module's report reaches only the watches with this id. It may come after the address has a
  // new owner, and after a hook has reported the same change.
  MarkId only_for = kNoMark;
  const char* call = nullptr;         // see trace::MemoryChange
  uintptr_t caller = 0;               // the thread that makes that call
  const char* system_call = nullptr;  // in a hook's report

  [[nodiscard]] trace::MemoryChange traced() const { return {range, cause, source, origin, call}; }

  [[nodiscard]] bool ends_mapping() const {
    return (cause & (PINWATCH_UNMAPPED | PINWATCH_REPLACED | PINWATCH_MOVED)) != 0;
  }

  // Whether a registration of the pages is now wrong for certain. A discard leaves those of shared
  // memory in their file.
  [[nodiscard]] bool takes_pages(bool in_a_file) const {
    return stage != Stage::kBefore && stage != Stage::kDuplicate && certain &&
           (ends_mapping() || !in_a_file);
  }

  // The pages may be as they were, but the watches can no longer be relied on. Users see each such
  // change with the cause PINWATCH_REQUESTED.
  static Change precaution(Range range, uint32_t source, Reach reach = Reach::kAll,
                           Stage stage = Stage::kOnly) {
    return {.range = range,
            .cause = PINWATCH_REQUESTED,
            .source = source,
            .stage = stage,
            .reach = reach};
  }
  [[nodiscard]] bool is_a_precaution() const { return cause == PINWATCH_REQUESTED; }
  static Change hooks_are_not_enough() {
    return precaution(Range::everything(), PINWATCH_FROM_HOOK, Reach::kSeenByHooksOnly,
                      Stage::kBefore);
  }
  static Change events_were_lost() { return precaution(Range::everything(), PINWATCH_FROM_KERNEL); }
  // One of those two.
  [[nodiscard]] bool is_a_loss_of_a_source() const {
    return is_a_precaution() &&
           (reach == Reach::kSeenByHooksOnly || source == PINWATCH_FROM_KERNEL);
  }
};

}  // namespace pinwatch::notifier
