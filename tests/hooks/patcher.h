// A library that writes a jump over the entry of libc's munmap, in the way that libfabric does.
#pragma once

#include <cstddef>

#pragma GCC visibility push(default)
namespace pinwatch::test::patcher {

enum class Forwards { kThroughSyscall, kByAnInstruction, kByAGeneralInstruction };

// With `closes` it makes the code read-only again.
void patch(Forwards how, bool closes = true);
void restore();
// The calls for this address that its munmap has seen.
int calls_for(const void* address);

}  // namespace pinwatch::test::patcher
#pragma GCC visibility pop
