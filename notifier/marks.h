// The notifier's side of a MarkingSource. Private to this folder.
#pragma once

#include "notifier/running_sources.h"

namespace pinwatch::notifier::marks {

// The source for host memory, if that marks its watches.
inline MarkingSource* running() {
  MarkingSource* const source = process.marking_source.load();
  return sources::running() == source ? source : nullptr;
}

// Makes the source that has just started known to hits.
void use(MarkingSource& source);

// Returns 0, or -EOPNOTSUPP if the source refuses, as it does at its limit.
int add(MarkingSource& source, Watch& watch, Range to_be_pinned);

}  // namespace pinwatch::notifier::marks
