// Runs work in a process of its own, so that a crash or a hang is a result.
//
// The first process never opens a device or a cache. So each child starts with one thread, no hook
// and no driver, and reads the PINWATCH_ variables afresh.
#pragma once

#include "base/linux/sys.h"
#include "tools/selftest/result.h"

namespace pinwatch::selftest {

// Empty if the child had not ended within the limit. What it prints is kept out of our output, and
// quoted if it dies.
std::optional<Result> in_child(const std::string& name, sys::Nanos limit, const Work& work);

// Ends a child with its result. Work that has called exec comes here by itself.
[[noreturn]] void answer(const Result& result);

}  // namespace pinwatch::selftest
