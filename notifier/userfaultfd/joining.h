// The kernel merges no mapping that is registered with userfaultfd with one that is not. So the
// hooks call these, which register what would have merged.
#pragma once

#include "base/range.h"

namespace pinwatch::notifier {

// After a call. A new mapping is private, anonymous and writable. Changed pages have new flags, or
// a mapping of another kind.
void join_new_mapping(Range pages);
void join_changed_pages(Range pages, bool may_be_anonymous = true);
// Before a call that makes pages writable.
void prepare_writable_pages(Range pages);
// False if those three have nothing to do.
bool joins_mappings();
// Whether a boundary between two mappings may be one that our userfaultfd has caused.
bool may_have_split_mappings();

}  // namespace pinwatch::notifier
