// What safety rests on in the kernel's memory management. Enterprise kernels have backports, and
// emulators accept calls that they ignore, so a version number does not answer these questions.
// base/linux/userfaultfd.h has the trials of that interface.
#pragma once

#include <cstdlib>
#include <cstring>

namespace pinwatch::kernel_trials {

// Whether MADV_WIPEONFORK is more than accepted.
bool heeds_wipe_on_fork();

// From Linux 5.9 to 5.18, the first write after mprotect copies a private page that is pinned. The
// registration then keeps the old page.
bool mprotect_keeps_pinned_pages();

// Before Linux 5.12, the parent's first write after fork can do the same. Trying that would take a
// device and a fork, which is itself the harm. So this goes by number, and a backport goes unused.
bool fork_keeps_pinned_pages();

// Valgrind stands between the program and the kernel, and no trial there ends as it should.
inline bool runs_under_valgrind() {
  const char* const preload = std::getenv("LD_PRELOAD");
  return preload != nullptr && std::strstr(preload, "vgpreload_core") != nullptr;
}

}  // namespace pinwatch::kernel_trials
