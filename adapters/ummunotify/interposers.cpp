// libpinwatch-ummunotify.so: the calls through which a program reaches /dev/ummunotify. For any
// other file they only forward.
#undef _FORTIFY_SOURCE  // it would define some of these inline
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>

#include "adapters/ummunotify/device.h"
#include "base/loader/search_order.h"
#include "runtime/settings.h"

#define PINWATCH_NEXT(name) search_order::next<::name>(#name)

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

// Turns a result with a negative errno value into libc's.
template <class Result>
Result like_libc(Result result) {
  if (result >= 0) return result;
  errno = static_cast<int>(-result);
  return -1;
}

// A real /dev/ummunotify is left alone. The kernel has read the path, so it is safe to read.
int after_open(int result, const char* path, int flags) {
  if (result >= 0 || errno != ENOENT || std::string_view(path) != "/dev/ummunotify" ||
      !Settings::from_environment().ummunotify) {
    return result;
  }
  return like_libc(ummunotify::open(flags));
}

mode_t mode_of(int flags, va_list rest) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

void* map(decltype(&mmap) next, void* address, size_t length, int protection, int flags,
          int descriptor, off_t offset) {
  if (const auto* device = (flags & MAP_ANONYMOUS) == 0 ? ummunotify::find(descriptor) : nullptr) {
    descriptor = like_libc(ummunotify::file_to_map(*device, length, offset));
    if (descriptor < 0) return MAP_FAILED;
  }
  return next(address, length, protection, flags, descriptor, offset);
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
  return device != nullptr ? like_libc(ummunotify::read(*device, buffer, bytes))
                           : PINWATCH_NEXT(read)(descriptor, buffer, bytes);
}

PINWATCH_EXPORT ssize_t __read_chk(int descriptor, void* buffer, size_t bytes, size_t room) {
  ummunotify::Device* device = bytes <= room ? ummunotify::find(descriptor) : nullptr;
  return device != nullptr ? like_libc(ummunotify::read(*device, buffer, bytes))
                           : PINWATCH_NEXT(__read_chk)(descriptor, buffer, bytes, room);
}

PINWATCH_EXPORT int close(int descriptor) {
  if (ummunotify::Device* device = ummunotify::find(descriptor)) ummunotify::close(*device);
  return PINWATCH_NEXT(close)(descriptor);
}

PINWATCH_EXPORT void* mmap(void* address, size_t length, int protection, int flags, int descriptor,
                           off_t offset) noexcept {
  return map(PINWATCH_NEXT(mmap), address, length, protection, flags, descriptor, offset);
}

PINWATCH_EXPORT void* mmap64(void* address, size_t length, int protection, int flags,
                             int descriptor, off64_t offset) noexcept {
  return map(PINWATCH_NEXT(mmap64), address, length, protection, flags, descriptor, offset);
}

// Like glibc's, it takes an argument whether or not one was passed.
[[gnu::no_sanitize_address]] PINWATCH_EXPORT int ioctl(int descriptor, unsigned long request,
                                                       ...) noexcept {
  va_list rest;
  va_start(rest, request);
  void* const argument = va_arg(rest, void*);
  va_end(rest);
  ummunotify::Device* device = _IOC_TYPE(request) == 'U' ? ummunotify::find(descriptor) : nullptr;
  return device != nullptr ? like_libc(ummunotify::control(*device, request, argument))
                           : PINWATCH_NEXT(ioctl)(descriptor, request, argument);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace pinwatch::preload
