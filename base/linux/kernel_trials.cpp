#include "base/linux/kernel_trials.h"

#include <optional>

#include "base/containers/arena.h"
#include "base/linux/descriptor.h"

namespace pinwatch::kernel_trials {
namespace {

// A pipe holds a page that vmsplice gave it as a pin does. Returns nothing if the calls are
// refused, or if vmsplice makes a copy.
std::optional<bool> pipe_sees_a_write_after_mprotect(void* page) {
  std::array<int, 2> ends{};
  if (sys::call(SYS_pipe2, ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return std::nullopt;
  const Descriptor out(ends[0]);
  const Descriptor in(ends[1]);
  auto* const bytes = static_cast<volatile char*>(page);
  const iovec held{page, 2};
  bytes[0] = 0;
  if (sys::call(SYS_vmsplice, in.get(), &held, 1, 0) != 2) return std::nullopt;
  bytes[0] = 1;
  if (sys::call(SYS_mprotect, page, page_size(), PROT_READ) != 0 ||
      sys::call(SYS_mprotect, page, page_size(), PROT_READ | PROT_WRITE) != 0) {
    return std::nullopt;
  }
  bytes[1] = 1;
  std::array<char, 2> seen{};
  sys::call(SYS_read, out.get(), seen.data(), seen.size());
  return seen[0] == 1 ? std::optional(seen[1] == 1) : std::nullopt;
}

}  // namespace

// A kernel that implements it refuses it for shared memory.
bool heeds_wipe_on_fork() {
  void* const page = map_private(page_size());
  if (page == nullptr) return true;  // nothing else will start either
  const bool shared = sys::call(SYS_mmap, page, page_size(), PROT_NONE,
                                MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) > 0;
  const bool heeded = !shared || !wipe_on_fork(page, page_size());
  unmap_private(page, page_size());
  return heeded;
}

bool mprotect_keeps_pinned_pages() {
  void* const page = map_private(page_size());
  std::optional<bool> kept;
  if (page != nullptr) {
    kept = pipe_sees_a_write_after_mprotect(page);
    unmap_private(page, page_size());
  }
  return kept ? *kept : sys::kernel_is_at_least(5, 19);
}

bool fork_keeps_pinned_pages() { return sys::kernel_is_at_least(5, 12); }

}  // namespace pinwatch::kernel_trials
