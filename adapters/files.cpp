// The calls through which a program reaches /dev/ummunotify or an RDMA device. For any other file
// they only forward.
#undef _FORTIFY_SOURCE  // it would define some of these inline
#include <fcntl.h>
#include <gnu/lib-names.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdarg>

#include "adapters/preload.h"
#include "adapters/ummunotify/device.h"
#include "hooks/extensions.h"

#define PINWATCH_NEXT(name) find_next<::name>(LIBC_SO, #name)

// NOLINTBEGIN(bugprone-reserved-identifier): the names are glibc's
extern "C" {
int __open_2(const char* path, int flags);
int __open64_2(const char* path, int flags);
int __openat_2(int folder, const char* path, int flags);
int __openat64_2(int folder, const char* path, int flags);
ssize_t __read_chk(int descriptor, void* buffer, size_t bytes, size_t room);
}

namespace pinwatch::preload {
namespace {

// A real /dev/ummunotify is left alone. The kernel has read the path, so it is safe to read.
int after_open(int result, const char* path, int flags) {
  if (result >= 0) note_opened(path);
  if (result >= 0 || errno != ENOENT || std::string_view(path) != "/dev/ummunotify" ||
      !settings().ummunotify) {
    return result;
  }
  return static_cast<int>(hooks::like_libc(ummunotify::open(flags)));
}

mode_t mode_of(int flags, va_list rest) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

// A vendor's own verbs, such as mlx5dv_create_qp, reach no interposer, but they do come through
// here.
long control(int descriptor, unsigned long request, void* argument, hooks::Call call) {
  if (static_cast<uint32_t>(request) == static_cast<uint32_t>(RDMA_VERBS_IOCTL)) {
    return until_it_fits(call, failed_with_enomem);
  }
  ummunotify::Device* device = _IOC_TYPE(request) == 'U' ? ummunotify::find(descriptor) : nullptr;
  return device != nullptr ? hooks::like_libc(ummunotify::control(*device, request, argument))
                           : call();
}

// The loader's lookup takes a lock, which a signal handler or the child of a vfork must not meet.
[[gnu::constructor]] void load() {
  const SavedErrno saved;
  PINWATCH_NEXT(open), PINWATCH_NEXT(open64), PINWATCH_NEXT(openat), PINWATCH_NEXT(openat64);
  PINWATCH_NEXT(__open_2), PINWATCH_NEXT(__open64_2), PINWATCH_NEXT(__openat_2);
  PINWATCH_NEXT(__openat64_2), PINWATCH_NEXT(read), PINWATCH_NEXT(__read_chk);
  PINWATCH_NEXT(close);
  hooks::adapter_ioctl = control;
}

}  // namespace

extern "C" {

#define PINWATCH_OPEN_WITH_MODE(name, ...)  \
  va_list rest;                             \
  va_start(rest, flags);                    \
  const mode_t mode = mode_of(flags, rest); \
  va_end(rest);                             \
  return after_open(PINWATCH_NEXT(name)(__VA_ARGS__, flags, mode), path, flags)

PINWATCH_EXPORT int open(const char* path, int flags, ...) { PINWATCH_OPEN_WITH_MODE(open, path); }

PINWATCH_EXPORT int open64(const char* path, int flags, ...) {
  PINWATCH_OPEN_WITH_MODE(open64, path);
}

PINWATCH_EXPORT int openat(int folder, const char* path, int flags, ...) {
  PINWATCH_OPEN_WITH_MODE(openat, folder, path);
}

PINWATCH_EXPORT int openat64(int folder, const char* path, int flags, ...) {
  PINWATCH_OPEN_WITH_MODE(openat64, folder, path);
}

PINWATCH_EXPORT int __open_2(const char* path, int flags) {
  return after_open(PINWATCH_NEXT(__open_2)(path, flags), path, flags);
}

PINWATCH_EXPORT int __open64_2(const char* path, int flags) {
  return after_open(PINWATCH_NEXT(__open64_2)(path, flags), path, flags);
}

PINWATCH_EXPORT int __openat_2(int folder, const char* path, int flags) {
  return after_open(PINWATCH_NEXT(__openat_2)(folder, path, flags), path, flags);
}

PINWATCH_EXPORT int __openat64_2(int folder, const char* path, int flags) {
  return after_open(PINWATCH_NEXT(__openat64_2)(folder, path, flags), path, flags);
}

PINWATCH_EXPORT ssize_t read(int descriptor, void* buffer, size_t bytes) {
  ummunotify::Device* device = ummunotify::find(descriptor);
  return device != nullptr ? hooks::like_libc(ummunotify::read(*device, buffer, bytes))
                           : PINWATCH_NEXT(read)(descriptor, buffer, bytes);
}

PINWATCH_EXPORT ssize_t __read_chk(int descriptor, void* buffer, size_t bytes, size_t room) {
  ummunotify::Device* device = bytes <= room ? ummunotify::find(descriptor) : nullptr;
  return device != nullptr ? hooks::like_libc(ummunotify::read(*device, buffer, bytes))
                           : PINWATCH_NEXT(__read_chk)(descriptor, buffer, bytes, room);
}

PINWATCH_EXPORT int close(int descriptor) {
  if (ummunotify::Device* device = ummunotify::find(descriptor)) ummunotify::close(*device);
  return PINWATCH_NEXT(close)(descriptor);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace pinwatch::preload
