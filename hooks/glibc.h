// Puts the hooks into glibc, keeps them there, and decides whether they are trusted.
#pragma once

#include "hooks/extensions.h"

namespace pinwatch::hooks {

// Whether the call is one of our test calls, which the hook then notes and does not make.
bool is_test_call(const SystemCall& call);

// After a successful mprotect. That is how another patcher begins and ends a change of glibc.
void note_protection_of(Range pages, int protection);

// Makes a call that discards pages. A page of code then comes back from its file, without hooks.
long discard(Range pages, Call call);

// After a successful mmap of a file. The loader may be mapping another libc or a GPU's driver.
void note_mapped_file(const SystemCall& call, uintptr_t address);

}  // namespace pinwatch::hooks
