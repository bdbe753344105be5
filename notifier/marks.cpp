#include "notifier/marks.h"

#include "notifier/notifier.h"

namespace pinwatch::notifier {
namespace {

using Mark = MarkingSource::Mark;

// The marks of a source that is lost can still be read.
Mark mark_of(const Watch& watch) {
  const MarkId id = Registry::mark_id_of(watch);
  return id != kNoMark ? process.marking_source.load()->mark(id) : Mark::kClear;
}

}  // namespace

void marks::use(MarkingSource& source) {
  observe(kHadModule);
  process.marking_source.store(&source);
  slow_path.follow(source.counter());
  source.wake();
}

int marks::add(MarkingSource& source, Watch& watch, Range to_be_pinned) {
  MarkId id = kNoMark;
  if (source.watch(watch.range().pages(), to_be_pinned, id) != 0) return -EOPNOTSUPP;
  process.registry.note_mark(watch, id, &source);
  // A report that was delivered before the registry knew the id has reached no watch.
  if (source.mark(id) == Mark::kChanged) {
    MarkingSource::report({.range = watch.range().pages(),
                           .cause = PINWATCH_DISCARDED,
                           .source = PINWATCH_FROM_KERNEL,
                           .only_for = id});
  }
  return 0;
}

bool has_module() { return marks::running() != nullptr; }

void note_registered(Watch& watch, Paging paging) {
  MarkingSource* const source = process.marking_source.load();
  if (source == nullptr || Registry::source_of(watch) != source) return;
  source->record(Registry::mark_id_of(watch), paging);
  if (mark_of(watch) != Mark::kClear) wait_for_events();
}

// The module ignores the page faults only of the thread that made a watch, so this one makes
// another. The first sees each unmap until the second is in its place.
bool prepare_to_pin(Watch& watch) {
  MarkingSource* const source = process.marking_source.load();
  if (source == nullptr || Registry::source_of(watch) != source) return true;
  const MarkId first = Registry::mark_id_of(watch);
  if (marks::add(*source, watch, watch.range().pages()) != 0) return false;
  const bool is_intact = source->mark(first) == Mark::kClear;
  source->unwatch(first);
  return is_intact;
}

bool is_unmarked(const Watch& watch) { return mark_of(watch) == Mark::kClear; }

// A mark that is suspect again afterwards is so for an event that came during this call, unless the
// module is lost. The thread that has noticed that may not have invalidated the watches yet.
bool is_valid(const Watch& watch) {
  wait_for_unmarked_events();
  if (!watch.valid()) return false;
  if (is_unmarked(watch)) return true;
  wait_for_events();
  return has_module() && mark_of(watch) != Mark::kChanged && watch.valid();
}

EventCounter event_counter() {
  const MarkingSource* const source = marks::running();
  if (source == nullptr) return {};
  return {&source->counter(), source->counter_descriptor()};
}

void advance_event_counter() { process.marking_source.load()->advance_counter(); }

}  // namespace pinwatch::notifier
