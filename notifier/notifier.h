// The notifier as the owners of watches use it. start() in ladder.h comes first.
#pragma once

#include "base/export.h"
#include "notifier/survey.h"
#include "notifier/watch.h"

namespace pinwatch::notifier {

struct Armed {
  // -EFAULT: part is not mapped. -EOPNOTSUPP: no source can watch it. -EAGAIN: it is changing, or
  // pages that were not handed over cannot be trusted. -ENOMEM.
  int error = 0;
  Survey memory;
};

// Starts to watch `range`, of which the caller owns `handed`. Pages pinned after a success are
// the mapped ones for as long as may_use() says so. disarm() must follow, whatever the result.
PINWATCH_EXPORT Armed arm(Watch& watch, Range range, Range handed);

// Arms and publishes a watch that acts on what it is told, and so must hear nothing of the
// address's previous owner. Memory that cannot be watched in full is watched as far as it can.
// `sharing` is set before the watch can be told anything.
PINWATCH_EXPORT void arm_guard(Watch& watch, Range range, Sharing& sharing);

// The same with no system call, for a part of another watch that stays armed for longer.
PINWATCH_EXPORT void arm_guard_within(Watch& watch, Range range);

// Once it has returned, the watch is told nothing more. Does nothing to one that is not armed.
PINWATCH_EXPORT void disarm(Watch& watch);

// From now on watches are also told, in Stage::kAfter, what a hooked call really did.
PINWATCH_EXPORT void want_confirmations();

// Returns once every release whose call has returned is applied to the watches.
PINWATCH_EXPORT void settle();

// Whether `part` of a watch still has its pages. With `handed` the caller owns that part, so that
// it is beyond doubt from here on.
PINWATCH_EXPORT bool may_use(Watch& watch, Range part, bool handed);

// While it lives, no watch is told anything. For reading what a callback has written.
class PINWATCH_EXPORT Standstill {
 public:
  Standstill();
  ~Standstill();
  Standstill(const Standstill&) = delete;
  Standstill& operator=(const Standstill&) = delete;
};

// A release that the caller knows of.
void request_invalidation(Range range);

}  // namespace pinwatch::notifier
