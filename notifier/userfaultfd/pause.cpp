#include "notifier/userfaultfd/pause.h"

#include "base/lock.h"
#include "notifier/registry.h"
#include "notifier/userfaultfd/record.h"
#include "notifier/userfaultfd/whole_mappings.h"

namespace pinwatch::notifier::whole_mappings {

void Pause::unregister(Range pages, bool takes) {
  for_each_registered_part(pages, takes, [&](Range part, bool anonymous) {
    remove_from_source(part);
    pages_ = pages_.hull(part);
    anonymous_ = anonymous;
  });
}

// The record keeps discarded pages, since they are registered again at once.
void Pause::begin(Range pages, bool discards) {
  if (!record.all.may_touch(pages) || !in_use()) return;
  // After this the record has no mapping that a raw call has ended.
  sources::wait_for_delivery(kBriefWait);
  if (!discards) return unregister(pages, true);
  if (is_on()) return;  // process_madvise comes here for each range
  const auto length = pages.size() > kLargestBriefDiscard ? ForkDelay::kLong : ForkDelay::kBrief;
  if (of_discard_.emplace(length).holds()) unregister(pages, false);
  if (!is_on()) of_discard_.reset();
}

void Pause::note_resized(Range pages) {
  if (!is_on()) {
    // A miss may have registered the mapping since the call began, and recorded its old end. The
    // kernel has then registered the new pages too.
    begin(pages, false);
    if (!is_on()) return;
    registry.forget_mapping(pages);
    remove_from_source(pages);
  }
  // A block that keeps growing would otherwise have all its pages walked at each step.
  const bool is_watched = registry.may_watch(pages);
  const Registry::Guard guard = registry.try_lock();
  const bool is_needed = is_watched || !guard || record.all.touches(pages);
  pages_ = is_needed ? pages : Range{};
}

bool Pause::unregister_for_good(Range pages, FunctionRef<void()> before) {
  if (add_to_source(pages) != 0) return false;
  before();
  registry.forget_mapping(pages);
  if (const Registry::Guard guard = registry.try_lock()) record.remove(pages);
  remove_from_source(pages);
  return true;
}

void Pause::resume() {
  if (!is_on()) return;
  const Range pages = std::exchange(pages_, {});
  if (of_discard_) {
    bool is_whole = true;
    if (!for_each_registered_part(pages, false, [&](Range part, bool /*anonymous*/) {
          is_whole &= add_to_source(part) == 0;
        })) {
      is_whole = add_to_source(pages) == 0;
    }
    if (!is_whole) registry.forget_mapping(pages);
    return of_discard_.reset();
  }
  if (add_to_source(pages) != 0) return registry.forget_mapping(pages);
  const Registry::Guard guard = registry.try_lock();
  if (!guard) return;
  record.add(pages, anonymous_);
  // The last watch may have ended during the pause, and a registered file has no fault-around.
  if (!anonymous_) remove_later(pages);
}

}  // namespace pinwatch::notifier::whole_mappings
