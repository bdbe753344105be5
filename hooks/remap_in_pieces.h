// Pieces of a private mapping that were first written while our userfaultfd kept them apart never
// merge again. mremap refuses a range that has several mappings, so it is made for each of them.
#pragma once

#include "base/range.h"
#include "hooks/extensions.h"

namespace pinwatch::hooks {

// It makes the program's own call if the kernel shows anything that tells the mappings apart.
long remap_in_pieces(Range old_pages, size_t new_size, int flags, uintptr_t target, Call call);

}  // namespace pinwatch::hooks
