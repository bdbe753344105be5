// A system call that a stub has taken out of glibc.
#pragma once

#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "base/linux/sys.h"

namespace pinwatch::hooks {

// The assembly of each architecture fills it. Two copies of pinwatch in a process share it, so a
// change needs a new kStubPageMark.
struct SystemCall {
  // glibc's function for a call that is a cancellation point. It fails with -1 and errno.
  using Cancellable = long(long, long, long, long, long, long, long number);

  long number;
  std::array<long, 6> arguments;
  uintptr_t site;        // the address after the diverted instruction
  Cancellable* through;  // null unless the call is to be made by that function
};

// It returns what the kernel does, so a failure is a negative errno value.
using Handler = long(const SystemCall& call);

// The calls that have a hook. All others go straight back to glibc.
inline constexpr auto kMemoryCalls = std::to_array<long>(
    {SYS_mmap, SYS_munmap, SYS_mremap, SYS_madvise, SYS_process_madvise, SYS_brk, SYS_mprotect,
     SYS_pkey_mprotect, SYS_shmat, SYS_shmdt, SYS_remap_file_pages});
inline constexpr auto kOtherCalls = std::to_array<long>(
    {SYS_truncate, SYS_ftruncate, SYS_fallocate, SYS_ioctl, SYS_mlock, SYS_mlock2, SYS_munlock,
     SYS_unshare, SYS_setns, SYS_capset, SYS_io_uring_register});

// The variable that holds the first handler. If another copy of pinwatch has come first, it is that
// copy's, and we have put our handler in front of what it held.
using FirstHandler = std::atomic<Handler*>;  // its stores pair with the stubs' loads
FirstHandler& first_handler();
void chain_to(FirstHandler& other_copys);

// Passes a call on to the other copy's handler, or makes it.
long forward(const SystemCall& call);

// This copy's handler.
long handle(const SystemCall& call);

// Where the stubs go. The first is assembly, and takes the registers of a system call.
extern "C" {
void pinwatch_enter_hook();
long pinwatch_enter_fallocate(long descriptor, long mode, long offset, long length,
                              SystemCall::Cancellable* through);
}

}  // namespace pinwatch::hooks
