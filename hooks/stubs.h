// The pages of stubs, and the diversion of the sites in some code. One thread at a time may come
// here. Nothing allocates.
#pragma once

#include "hooks/sites.h"
#include "hooks/system_call.h"

namespace pinwatch::hooks {

enum class Calls : bool { kOnMemory, kAll };

// Diverts each site of that shape that has a hook. False if the code cannot be written, or if there
// is no room for a stub within its reach.
bool divert(Range code, Site::Shape shape, Calls calls, CodeWriter& writer);

// A site in this range that this copy has ever diverted, or 0. Any thread may ask.
uintptr_t diverted_site_in(Range range);

// The variable through which a diverted site of this function calls, or null if it has none. It may
// be that of another copy of pinwatch.
FirstHandler* handler_of(Range function);

}  // namespace pinwatch::hooks
