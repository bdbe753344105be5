#pragma once

namespace pinwatch::hooks {

// Gets what dlsym or dlvsym found in one library under a name that starts with "ibv_", and returns
// what the caller is given. It is set before the program starts.
using StandIn = void*(const char* name, void* found);
[[gnu::visibility("hidden")]] extern StandIn* stand_in;

}  // namespace pinwatch::hooks
