#include "cache/job.h"

#include "notifier/notifier.h"

namespace pinwatch::cache {

Job::~Job() {
  if (is_watched_) notifier::disarm(*this);
}

void Job::watch() {
  notifier::Sharing sharing;
  notifier::arm_guard(*this, request.bytes, sharing, false);
  is_watched_ = true;
}

Pieces::Item& Job::take_piece() {
  const std::span<Pieces::Item> items = pieces->items();
  while (!items[next_].lacks_keys) ++next_;
  --waiting;
  return items[next_++];
}

// Only what the program has done to its buffer cancels, and not what a source merely suspects.
bool Job::changed(const notifier::Change& change, bool /*first*/) {
  const bool is_a_precaution =
      (change.cause == PINWATCH_REQUESTED && change.source != PINWATCH_FROM_CALLER) ||
      (change.only_for != notifier::kNoMark && !change.certain);
  return !is_a_precaution && !cancelled_.exchange(true);
}

}  // namespace pinwatch::cache
