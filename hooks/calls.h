// What each system call does to pages. The hook of the libc function and the hook of syscall() both
// come here, with a Call that goes on to the next definition.
#pragma once

#include <sys/mman.h>
#include <sys/types.h>
#include <sys/uio.h>

#include <cerrno>

#include "base/function_ref.h"
#include "hooks/sanitizer.h"
#include "hooks/symbols.h"
#include "notifier/hooked_call.h"

namespace pinwatch::hooks {

// Returns what the libc function does, which is -1 for a failure.
using Call = FunctionRef<long()>;

// Turns the kernel's result into libc's.
inline long like_libc(long result) {
  if (result >= 0) return result;
  errno = static_cast<int>(-result);
  return -1;
}

inline constexpr long kFailed = -1;

// Calls the next definition of a hooked function, or makes the system call if there is none.
template <class Function, class... Arguments>
long forward(Symbol symbol, long number, Arguments... arguments) {
  if (auto* function = next<Function>(symbol)) return sys::word(call_out(function, arguments...));
  return like_libc(sys::call(number, arguments...));
}

inline int as_int(long result) { return static_cast<int>(result); }

// Returns an empty range if the kernel will refuse these arguments.
inline Range whole_pages(uintptr_t address, size_t length) {
  const Range pages = Range::clamped(untagged(address), length).pages();
  return address % page_size() == 0 && pages.end <= UINTPTR_MAX / 2 ? pages : Range{};
}

// The processor mispredicts each return that was pending across a system call. So the commonest
// hooks have these inline, and go through no Call.
template <class Forward>
[[gnu::always_inline]] inline long changing_memory(Range pages, uint32_t cause, Forward call,
                                                   bool certain = true,
                                                   const void* caller = nullptr) {
  if (certain) before_release(pages, cause);
  notifier::HookedCall hooked(pages);
  hooked.expect(pages, cause, caller);
  const long result = call();
  if (result != kFailed) hooked.confirm(pages, cause, certain);
  return result;
}

template <class Forward>
[[gnu::always_inline]] inline long on_munmap(uintptr_t address, size_t length, Forward call) {
  const Range pages = whole_pages(address, length);
  notifier::HookedCall hooked(pages);
  hooked.expect(pages, PINWATCH_UNMAPPED);
  if (sanitizer != nullptr && !hooked.is_nested()) [[unlikely]] {
    sanitizer->before_unmap(pages, PINWATCH_UNMAPPED);
  }
  const long result = call();
  if (result != kFailed) hooked.confirm(pages, PINWATCH_UNMAPPED);
  return result;
}

inline bool may_replace(int map_flags) {
  return (map_flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED;
}

inline bool may_merge_with_registered(Range pages, int protection, int map_flags) {
  constexpr int kKind = MAP_TYPE | MAP_ANONYMOUS | MAP_HUGETLB | MAP_GROWSDOWN;
  return (map_flags & kKind) == (MAP_PRIVATE | MAP_ANONYMOUS) && (protection & PROT_WRITE) != 0 &&
         notifier::registered_mappings.may_touch(pages);
}

// `result` is mmap's. The kernel may have put the mapping where a watch has lost its pages unseen,
// or beside a mapping that it would have merged with if that were not registered.
[[gnu::always_inline]] inline void after_mmap(long result, size_t length, int protection,
                                              int flags) {
  if (result == kFailed) return;
  const Range pages = whole_pages(static_cast<uintptr_t>(result), length);
  if (!may_replace(flags)) notifier::note_new_pages(pages);
  if (may_merge_with_registered(pages, protection, flags)) notifier::join_new_mapping(pages);
}

// A mapping has changed its size, its address, or both.
void after_remap(Range old_pages, Range new_pages);

long on_mmap(uintptr_t address, size_t length, int protection, int flags, Call call);
// For mlock and munlock.
long on_flag_change(uintptr_t address, size_t length, Call call);
long on_mprotect(uintptr_t address, size_t length, int protection, Call call);
long on_mremap(uintptr_t address, size_t old_length, size_t new_length, int flags, uintptr_t target,
               Call call);
long on_madvise(uintptr_t address, size_t length, int advice, Call call,
                const void* caller = nullptr);
long on_process_madvise(const iovec* ranges, size_t count, int advice, Call call);
long on_brk(uintptr_t new_break, Call call);
long on_sbrk(intptr_t increment, Call call);
long on_shmat(int segment, uintptr_t address, int flags, Call call);
long on_shmdt(uintptr_t address, Call call);
long on_remap_file_pages(uintptr_t address, size_t length, Call call);
long on_ioctl(unsigned long request, const void* argument, Call call);
long on_unshare(int flags, Call call);
long on_setns(Call call);
long on_capset(Call call);
long on_truncate(const char* path, off_t length, Call call);
long on_ftruncate(int descriptor, off_t length, Call call);
long on_fallocate(int descriptor, int mode, off_t offset, off_t length, Call call);

}  // namespace pinwatch::hooks
