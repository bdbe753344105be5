#include "notifier/pause.h"

#include <pthread.h>

#include "base/lock.h"
#include "notifier/hooked_call.h"
#include "notifier/process.h"
#include "notifier/upkeep.h"
#include "notifier/whole_mappings.h"

namespace pinwatch::notifier::whole_mappings {
namespace {

// No child may inherit a mapping that a discard has split for the moment.
PINWATCH_FORK_WIPED(ForkDelay, paused_discards);

[[gnu::constructor]] void load() {
  pthread_atfork(
      [] {
        paused_discards.before_fork(100 * sys::kMillisecond);
        upkeep::end_suspensions();
      },
      [] { paused_discards.after_fork_in_parent(); }, nullptr);
}

// Unregistering walks every resident page. For many, waiting for the reader thread is cheaper.
bool cheaper_to_pause(Range pages) {
  constexpr size_t kFew = size_t{4} << 20;
  if (pages.size() <= kFew) return true;
  unsigned char resident = 1;
  sys::call(SYS_mincore, round_down(pages.start + pages.size() / 2, page_size()), 1, &resident);
  return (resident & 1) == 0;
}

}  // namespace

void Pause::for_unmap(Range pages) {
  for (Range rest = pages; !rest.empty();) {
    auto record = process.registry.try_lock_mappings(Registry::kNoWait);
    const Range part = record ? record->all().first_part(rest) : Range{};
    if (part.empty() || !cheaper_to_pause(part)) return;
    anonymous_ = record->anonymous().contains(part);
    record->remove(part);
    record.reset();
    remove_from_source(part);
    pages_ = pages_.hull(part);
    rest = rest.after(part);
  }
}

void Pause::for_discard(Range pages, bool by_allocator) {
  if (const auto record = process.registry.try_lock_mappings(Registry::kNoWait);
      !record || !record->anonymous().contains(pages) || record->suspended().contains(pages)) {
    return;
  }
  if (!cheaper_to_pause(pages)) return;
  if (!paused_discards.enter()) return paused_discards.leave();
  remove_from_source(pages);
  pages_ = pages;
  discards_ = true;
  may_stay_ = by_allocator;
}

void Pause::for_remap(Range pages, bool to_fixed_address) {
  upkeep::end_suspensions(pages);
  if (const auto record = process.registry.try_lock_mappings()) {
    const RangeSet& all = record->all();
    if (!all.overlaps(pages) || (!to_fixed_address && all.contains(pages))) return;
    anonymous_ = record->anonymous().overlaps(pages);
    record->remove(pages);
  }
  if (remove_if_ours(pages)) pages_ = pages;
}

void Pause::resume() {
  if (!is_on()) return;
  const Range pages = std::exchange(pages_, {});
  if (may_stay_ && upkeep::suspend(pages)) return paused_discards.leave();
  const bool registered = add_to_source(pages) == 0;
  if (!registered) note_mapping_change(pages, PINWATCH_REQUESTED);
  if (discards_) {
    paused_discards.leave();
  } else if (registered) {
    if (const auto record = process.registry.try_lock_mappings()) record->add(pages, anonymous_);
  }
}

}  // namespace pinwatch::notifier::whole_mappings
