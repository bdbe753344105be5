#pragma once

#include <array>

#include "hooks/calls.h"

namespace pinwatch::hooks {

using Arguments = std::array<long, 6>;
using SyscallHook = long(const Arguments& arguments, Call call);

// An adapter that is linked with the hooks may set this, to see the ring's buffer registrations.
extern SyscallHook* on_io_uring_register;

}  // namespace pinwatch::hooks
