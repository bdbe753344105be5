// Before Linux 6.11 the only way to ask about a mapping is to read /proc/self/maps up to it, which
// takes as long as there are mappings. These functions get the commonest answers from system calls
// that look up one mapping. They do not allocate. Where they have no answer, the caller reads the
// text.
#pragma once

#include <optional>

#include "base/linux/mappings.h"

namespace pinwatch::mapping_probes {

// Tries the probes on mappings of our own. They give no answers until that has succeeded.
void self_test();

// The whole mapping that has all of `pages`. It changes nothing.
std::optional<Range> mapping_around(Range pages);

// The same, if that mapping is private, anonymous and writable. It faults in the first of `pages`
// for writing, so they must be pinned already, or about to be.
std::optional<Mapping> anonymous_mapping_around(Range pages);

}  // namespace pinwatch::mapping_probes
