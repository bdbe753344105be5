#include "cache/engines/job.h"

#include "notifier/notifier.h"

namespace pinwatch::cache {

Job::~Job() { notifier::disarm(*this); }

// A watch can also fail for a buffer that stays as it is, while other threads keep changing its
// mapping. The request is then deferred like one that nothing can watch.
void Job::watch() {
  if (request.is_owned()) return;
  notifier::Sharing unused;
  const int result = notifier::arm_guard(*this, request.bytes, unused, false);
  if (result != 0 || !valid()) defer();
}

void Job::defer() {
  is_deferred = true;
  waiting = 0;
  pieces.reset();
}

bool Job::may_have_lost_pages() const {
  return missed_events_.load() ||
         std::ranges::any_of(pieces->items(), [](const Pieces::Item& item) {
           return region_of(item.lease)->module_has_reported(item.bytes());
         });
}

Pieces::Item& Job::take_piece() {
  const std::span<Pieces::Item> items = pieces->items();
  while (!items[next_].lacks_keys) ++next_;
  --waiting;
  return items[next_++];
}

// Only what the program has done to its buffer cancels, and not what a source merely suspects.
bool Job::changed(const notifier::Change& change, bool /*first*/) {
  if (change.only_for != notifier::kNoMark && !change.certain) return false;
  if (!change.is_a_precaution() || change.source == PINWATCH_FROM_CALLER) {
    return cancel();
  }
  missed_events_.store(true);
  return false;
}

}  // namespace pinwatch::cache
