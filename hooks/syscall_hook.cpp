// The same system calls, made through syscall().
#include "hooks/extensions.h"

#include <unistd.h>

#include <cstdarg>

#include "hooks/symbols.h"

namespace pinwatch::hooks {

namespace {

long forward(long number, const Arguments& a) {
  if (auto* function = next<long(long, ...)>("syscall")) {
    return call_out(function, number, a[0], a[1], a[2], a[3], a[4], a[5]);
  }
  return like_libc(sys::call6(number, a[0], a[1], a[2], a[3], a[4], a[5]));
}

long dispatch(long number, const Arguments& arguments) {
  const auto call = [&] { return forward(number, arguments); };
  const auto word = [&](size_t index) { return static_cast<uintptr_t>(arguments[index]); };
  const auto integer = [&](size_t index) { return static_cast<int>(arguments[index]); };
  switch (number) {
    case SYS_mmap:
      return on_mmap(word(0), word(1), integer(2), integer(3), call);
    case SYS_mprotect:
    case SYS_pkey_mprotect:
      return on_mprotect(word(0), word(1), integer(2), call);
    case SYS_munmap:
      return on_munmap(word(0), word(1), call);
    case SYS_mremap:
      return on_mremap(word(0), word(1), word(2), integer(3), word(4), call);
    case SYS_madvise:
      return on_madvise(word(0), word(1), integer(2), call);
    case SYS_process_madvise:
      return on_process_madvise(pointer_to<iovec>(word(1)), word(2), integer(3), call);
    case SYS_brk:
      return on_brk(word(0), call);
    case SYS_shmat:
      return on_shmat(integer(0), word(1), integer(2), call);
    case SYS_shmdt:
      return on_shmdt(word(0), call);
    case SYS_remap_file_pages:
      return on_remap_file_pages(word(0), word(1), call);
    case SYS_truncate:
      return on_truncate(pointer_to<char>(word(0)), arguments[1], call);
    case SYS_ftruncate:
      return on_ftruncate(integer(0), arguments[1], call);
    case SYS_fallocate:
      return on_fallocate(integer(0), integer(1), arguments[2], arguments[3], call);
    case SYS_ioctl:
      return on_ioctl(word(1), pointer_to(word(2)), call);
    case SYS_mlock:
    case SYS_mlock2:
    case SYS_munlock:
      return on_flag_change(word(0), word(1), call);
    case SYS_unshare:
      return on_unshare(integer(0), call);
    case SYS_setns:
      return on_setns(call);
    case SYS_capset:
      return on_capset(call);
    case SYS_io_uring_register:
      return on_io_uring_register != nullptr ? on_io_uring_register(arguments, call) : call();
    default:
      return call();
  }
}

}  // namespace

// Like glibc's, it takes six arguments however many were passed. So no sanitizer may check them.
extern "C" [[gnu::no_sanitize_address]] PINWATCH_EXPORT long syscall(long number, ...) noexcept {
  Arguments arguments;
  va_list rest;
  va_start(rest, number);
  for (long& argument : arguments) argument = va_arg(rest, long);
  va_end(rest);
  return dispatch(number, arguments);
}

}  // namespace pinwatch::hooks
