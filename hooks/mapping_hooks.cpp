// The libc functions that change mappings or files, and ioctl, which can give a mapping a
// userfaultfd.
#include "hooks/extensions.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>

namespace pinwatch::hooks {

namespace {

void* as_pointer(long result) { return pointer_to(static_cast<uintptr_t>(result)); }

[[gnu::noinline]] void* map_with_care(void* address, size_t length, int protection, int flags,
                                      int descriptor, off_t offset, Symbol symbol) noexcept {
  if (auto* translate = descriptor_to_map.load(std::memory_order_acquire)) {
    descriptor = translate(descriptor, length, offset);
    if (descriptor == -EINVAL) return as_pointer(like_libc(-EINVAL));
  }
  return as_pointer(on_mmap(address_of(address), length, protection, flags, [&] {
    return forward<decltype(mmap)>(symbol, SYS_mmap, address, length, protection, flags, descriptor,
                                   offset);
  }));
}

[[gnu::always_inline]] inline void* map(Symbol symbol, void* address, size_t length, int protection,
                                        int flags, int descriptor, off_t offset) {
  auto* function = next_if_known<decltype(mmap)>(symbol);
  if (function == nullptr || may_replace(flags) ||
      descriptor_to_map.load(std::memory_order_relaxed) != nullptr) {
    return map_with_care(address, length, protection, flags, descriptor, offset, symbol);
  }
  void* const pages = function(address, length, protection, flags, descriptor, offset);
  after_mmap(sys::word(pages), length, protection, flags);
  return pages;
}

[[gnu::flatten]] int unmap(Symbol symbol, void* address, size_t length) noexcept {
  return as_int(on_munmap(address_of(address), length, [&] {
    return forward<decltype(munmap)>(symbol, SYS_munmap, address, length);
  }));
}

int advise(Symbol symbol, void* address, size_t length, int advice, const void* caller) {
  return as_int(on_madvise(
      address_of(address), length, advice,
      [&] { return forward<decltype(madvise)>(symbol, SYS_madvise, address, length, advice); },
      caller));
}

// glibc keeps its own copy of the break, so this one cannot go to the kernel directly.
void* move_break(Symbol symbol, intptr_t increment) {
  return as_pointer(on_sbrk(increment, [&] {
    if (auto* function = next<decltype(sbrk)>(symbol)) return call_out(function, increment);
    errno = ENOMEM;
    return MAP_FAILED;
  }));
}

int cut_path(Symbol symbol, const char* path, off_t length) {
  return as_int(on_truncate(path, length, [&] {
    return forward<int(const char*, off_t)>(symbol, SYS_truncate, path, length);
  }));
}

int cut_file(Symbol symbol, int descriptor, off_t length) {
  return as_int(on_ftruncate(descriptor, length, [&] {
    return forward<decltype(ftruncate)>(symbol, SYS_ftruncate, descriptor, length);
  }));
}

int allocate(Symbol symbol, int descriptor, int mode, off_t offset, off_t length) {
  return as_int(on_fallocate(descriptor, mode, offset, length, [&] {
    return forward<decltype(fallocate)>(symbol, SYS_fallocate, descriptor, mode, offset, length);
  }));
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the names are glibc's
extern "C" {

PINWATCH_EXPORT void* mmap(void* address, size_t length, int protection, int flags, int descriptor,
                           off_t offset) noexcept {
  return map("mmap", address, length, protection, flags, descriptor, offset);
}

PINWATCH_EXPORT void* mmap64(void* address, size_t length, int protection, int flags,
                             int descriptor, off64_t offset) noexcept {
  return map("mmap64", address, length, protection, flags, descriptor, offset);
}

PINWATCH_EXPORT void* __mmap(void* address, size_t length, int protection, int flags,
                             int descriptor, off_t offset) noexcept {
  return map("__mmap", address, length, protection, flags, descriptor, offset);
}

PINWATCH_EXPORT int munmap(void* address, size_t length) noexcept {
  return unmap("munmap", address, length);
}

PINWATCH_EXPORT int __munmap(void* address, size_t length) noexcept {
  return unmap("__munmap", address, length);
}

PINWATCH_EXPORT void* mremap(void* address, size_t old_length, size_t new_length, int flags,
                             ...) noexcept {
  va_list rest;
  va_start(rest, flags);
  void* target = (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  return as_pointer(
      on_mremap(address_of(address), old_length, new_length, flags, address_of(target), [&] {
        return forward<decltype(mremap)>("mremap", SYS_mremap, address, old_length, new_length,
                                         flags, target);
      }));
}

PINWATCH_EXPORT int madvise(void* address, size_t length, int advice) noexcept {
  return advise("madvise", address, length, advice, __builtin_return_address(0));
}

PINWATCH_EXPORT int __madvise(void* address, size_t length, int advice) noexcept {
  return advise("__madvise", address, length, advice, __builtin_return_address(0));
}

// glibc ignores POSIX_MADV_DONTNEED, and gives any other number to the kernel as it is.
PINWATCH_EXPORT int posix_madvise(void* address, size_t length, int advice) noexcept {
  int error = 0;
  on_madvise(
      address_of(address), length, advice == POSIX_MADV_DONTNEED ? MADV_NORMAL : advice, [&] {
        error = call_out(next<decltype(posix_madvise)>("posix_madvise"), address, length, advice);
        return error == 0 ? 0 : -1;
      });
  return error;
}

PINWATCH_EXPORT ssize_t process_madvise(int process, const iovec* ranges, size_t count, int advice,
                                        unsigned flags) noexcept {
  return on_process_madvise(ranges, count, advice, [&] {
    return forward<decltype(process_madvise)>("process_madvise", SYS_process_madvise, process,
                                              ranges, count, advice, flags);
  });
}

PINWATCH_EXPORT int brk(void* new_break) noexcept {
  return as_int(on_brk(address_of(new_break),
                       [&] { return call_out(next<decltype(brk)>("brk"), new_break); }));
}

PINWATCH_EXPORT void* sbrk(intptr_t increment) noexcept { return move_break("sbrk", increment); }

PINWATCH_EXPORT void* __sbrk(intptr_t increment) noexcept {
  return move_break("__sbrk", increment);
}

PINWATCH_EXPORT void* shmat(int segment, const void* address, int flags) noexcept {
  return as_pointer(on_shmat(segment, address_of(address), flags, [&] {
    return forward<decltype(shmat)>("shmat", SYS_shmat, segment, address, flags);
  }));
}

PINWATCH_EXPORT int shmdt(const void* address) noexcept {
  return as_int(on_shmdt(address_of(address),
                         [&] { return forward<decltype(shmdt)>("shmdt", SYS_shmdt, address); }));
}

PINWATCH_EXPORT int remap_file_pages(void* address, size_t length, int protection, size_t page,
                                     int flags) noexcept {
  return as_int(on_remap_file_pages(address_of(address), length, [&] {
    return forward<decltype(remap_file_pages)>("remap_file_pages", SYS_remap_file_pages, address,
                                               length, protection, page, flags);
  }));
}

PINWATCH_EXPORT int truncate(const char* path, off_t length) noexcept {
  return cut_path("truncate", path, length);
}

PINWATCH_EXPORT int truncate64(const char* path, off64_t length) noexcept {
  return cut_path("truncate64", path, length);
}

PINWATCH_EXPORT int ftruncate(int descriptor, off_t length) noexcept {
  return cut_file("ftruncate", descriptor, length);
}

PINWATCH_EXPORT int ftruncate64(int descriptor, off64_t length) noexcept {
  return cut_file("ftruncate64", descriptor, length);
}

PINWATCH_EXPORT int fallocate(int descriptor, int mode, off_t offset, off_t length) {
  return allocate("fallocate", descriptor, mode, offset, length);
}

PINWATCH_EXPORT int fallocate64(int descriptor, int mode, off64_t offset, off64_t length) {
  return allocate("fallocate64", descriptor, mode, offset, length);
}

PINWATCH_EXPORT int mprotect(void* address, size_t length, int protection) noexcept {
  return as_int(on_mprotect(address_of(address), length, protection, [&] {
    return forward<decltype(mprotect)>("mprotect", SYS_mprotect, address, length, protection);
  }));
}

PINWATCH_EXPORT int pkey_mprotect(void* address, size_t length, int protection, int key) noexcept {
  return as_int(on_mprotect(address_of(address), length, protection, [&] {
    return forward<decltype(pkey_mprotect)>("pkey_mprotect", SYS_pkey_mprotect, address, length,
                                            protection, key);
  }));
}

PINWATCH_EXPORT int mlock(const void* address, size_t length) noexcept {
  return as_int(on_flag_change(address_of(address), length, [&] {
    return forward<decltype(mlock)>("mlock", SYS_mlock, address, length);
  }));
}

PINWATCH_EXPORT int munlock(const void* address, size_t length) noexcept {
  return as_int(on_flag_change(address_of(address), length, [&] {
    return forward<decltype(munlock)>("munlock", SYS_munlock, address, length);
  }));
}

// Like glibc's, it takes an argument whether or not one was passed.
[[gnu::no_sanitize_address]] PINWATCH_EXPORT int ioctl(int descriptor, unsigned long request,
                                                       ...) noexcept {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  const auto call = [&] {
    return on_ioctl(request, argument, [&] {
      return forward<decltype(ioctl)>("ioctl", SYS_ioctl, descriptor, request, argument);
    });
  };
  return as_int(adapter_ioctl != nullptr ? adapter_ioctl(descriptor, request, argument, call)
                                         : call());
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace pinwatch::hooks
