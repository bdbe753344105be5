// Registers memory with userfaultfd without changing the program's mappings.
//
// Registering a part of a mapping splits it. mremap then refuses the whole, huge pages at the split
// become small ones, and a child inherits the pieces. So only whole mappings are registered. A
// registered mapping in turn merges with no unregistered neighbour, so hooks register the
// neighbours that would have merged.
#pragma once

#include "base/function_ref.h"
#include "notifier/mapping_info.h"

namespace pinwatch::notifier::whole_mappings {

// Whether a source runs that is not the module. If not, the next two do nothing.
bool in_use();
int add_to_source(Range pages);
void remove_from_source(Range pages);

// Visits the parts that the record has, without its lock, and tells which are anonymous. With
// `takes` they leave the record. False if the lock could not be had.
bool for_each_registered_part(Range pages, bool takes, FunctionRef<void(Range, bool)> visit);

// Whether the source is in use, and has none of these pages as far as the record knows.
bool has_none_of(Range pages);

// What an earlier miss has found out about these pages, which are then registered still. The
// source's events must have been applied.
std::optional<MappingInfo> recall(Range pages);

// Registers the mappings of an inserted watch. `pinned` is the part that its owner pins, if it
// does. Returns 0, or -EOPNOTSUPP if the source refuses them.
int add(Watch& watch, Source& own, const MappingInfo& memory, Range pinned);

// Unregisters the mappings at and beside these pages that no watch needs any more.
void remove_unwatched(Range pages);

}  // namespace pinwatch::notifier::whole_mappings
