// What each system call does to pages. The hook of the libc function and the hook of syscall() both
// come here, with a Call that goes on to the next definition.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>

#include "base/sys.h"

namespace pinwatch::hooks {

// Refers to a lambda. It returns what the libc function does, which is -1 for a failure.
class Call {
 public:
  template <class Lambda>
  Call(const Lambda& lambda)  // NOLINT(google-explicit-constructor)
      : lambda_(&lambda), invoke_([](const void* target) {
          return sys::word((*static_cast<const Lambda*>(target))());
        }) {}

  long operator()() const { return invoke_(lambda_); }

 private:
  const void* lambda_;
  long (*invoke_)(const void*);
};

// Turns the kernel's result into libc's.
inline long like_libc(long result) {
  if (result >= 0) return result;
  errno = static_cast<int>(-result);
  return -1;
}

long on_mmap(uintptr_t address, size_t length, int flags, Call call);
long on_munmap(uintptr_t address, size_t length, Call call);
long on_mremap(uintptr_t address, size_t old_length, size_t new_length, int flags, uintptr_t target,
               Call call);
long on_madvise(uintptr_t address, size_t length, int advice, Call call);
long on_process_madvise(const iovec* ranges, size_t count, int advice, Call call);
long on_brk(uintptr_t new_break, Call call);
long on_sbrk(intptr_t increment, Call call);
long on_shmat(int segment, uintptr_t address, int flags, Call call);
long on_shmdt(uintptr_t address, Call call);
long on_remap_file_pages(uintptr_t address, size_t length, Call call);
long on_truncate(const char* path, off_t length, Call call);
long on_ftruncate(int descriptor, off_t length, Call call);
long on_fallocate(int descriptor, int mode, off_t offset, off_t length, Call call);

}  // namespace pinwatch::hooks
