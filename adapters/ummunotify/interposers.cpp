// libpinwatch-ummunotify.so: the calls through which a program reaches /dev/ummunotify. For any
// other file they only forward.
#undef _FORTIFY_SOURCE  // it would define some of these inline
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "adapters/ummunotify/device.h"
#include "base/loader/search_order.h"
#include "base/range.h"
#include "runtime/settings.h"
#include "runtime/summary.h"

#define PINWATCH_NEXT(name) search_order::next<name>(#name)

// NOLINTBEGIN(bugprone-reserved-identifier): the names are glibc's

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
  if (result >= 0 || errno != ENOENT || std::string_view(path) != "/dev/ummunotify") return result;
  const char* const obstacle = Settings::from_environment().ummunotify
                                   ? nullptr
                                   : "PINWATCH_ADAPTERS or PINWATCH_PROTECT leaves it out";
  if (!summary::note(summary::Adapter::kUmmunotify, obstacle)) return result;
  return like_libc(ummunotify::open(flags));
}

// A variadic function of libc's takes its last argument whether or not one was passed. Both ABIs
// have these in registers, so an interposer can pass on more words than it was given.
using Word = uintptr_t;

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

#define PINWATCH_OPEN(name, path, flags)                                          \
  PINWATCH_EXPORT int our_##name(Word a, Word b, Word c, Word d, ...) asm(#name); \
  int our_##name(Word a, Word b, Word c, Word d, ...) {                           \
    const int result = search_order::next<our_##name>(#name)(a, b, c, d);         \
    return after_open(result, pointer_to<char>(path), static_cast<int>(flags));   \
  }

PINWATCH_OPEN(open, a, b)
PINWATCH_OPEN(open64, a, b)
PINWATCH_OPEN(__open_2, a, b)
PINWATCH_OPEN(__open64_2, a, b)
PINWATCH_OPEN(openat, b, c)
PINWATCH_OPEN(openat64, b, c)
PINWATCH_OPEN(__openat_2, b, c)
PINWATCH_OPEN(__openat64_2, b, c)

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

PINWATCH_EXPORT int our_ioctl(int descriptor, unsigned long request, void* argument,
                              ...) asm("ioctl");
int our_ioctl(int descriptor, unsigned long request, void* argument, ...) {
  ummunotify::Device* device = _IOC_TYPE(request) == 'U' ? ummunotify::find(descriptor) : nullptr;
  return device != nullptr ? like_libc(ummunotify::control(*device, request, argument))
                           : search_order::next<our_ioctl>("ioctl")(descriptor, request, argument);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace pinwatch::preload
