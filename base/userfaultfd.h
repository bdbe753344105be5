// The kernel's userfaultfd interface, with no policy. The event source and `pinwatch doctor` use
// it.
#pragma once

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>

#include <span>

#include "base/descriptor.h"
#include "base/range.h"

namespace pinwatch::userfaultfd {

// Registers for write protection. Nothing is ever protected, so no page fault comes to us.
inline int add(int descriptor, Range pages) {
  uffdio_register request{
      .range = {pages.start, pages.size()}, .mode = UFFDIO_REGISTER_MODE_WP, .ioctls = 0};
  return sys::status(SYS_ioctl, descriptor, UFFDIO_REGISTER, &request);
}

inline int remove(int descriptor, Range pages) {
  uffdio_range request{pages.start, pages.size()};
  return sys::status(SYS_ioctl, descriptor, UFFDIO_UNREGISTER, &request);
}

// Returns -EAGAIN while a thread is inside a call whose event has not been read, and otherwise 0.
// Any other error means that the descriptor is no longer ours. The kernel looks for such a call
// before it rejects the empty argument, and takes no lock.
inline int probe(int descriptor) {
  uffdio_writeprotect empty{};
  const int result = sys::status(SYS_ioctl, descriptor, UFFDIO_WRITEPROTECT, &empty);
  if (result == -EINVAL) return 0;
  return result == -EAGAIN ? result : -EBADF;
}

// Returns the part of `room` that it filled. The threads that caused these events go on at once.
inline std::span<uffd_msg> read(int descriptor, std::span<uffd_msg> room) {
  const long bytes = sys::call(SYS_read, descriptor, room.data(), room.size_bytes());
  return room.first(bytes > 0 ? static_cast<size_t>(bytes) / sizeof(uffd_msg) : 0);
}

inline Descriptor create() {
  constexpr int kFlags = O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY;
  Descriptor descriptor(sys::status(SYS_userfaultfd, kFlags));
  if (descriptor.valid()) return descriptor;
  const Descriptor device = Descriptor::open("/dev/userfaultfd", O_RDWR);
  return Descriptor(sys::status(SYS_ioctl, device.get(), USERFAULTFD_IOC_NEW, kFlags));
}

// Returns a non-blocking descriptor that reports unmaps, discards and moves.
inline Descriptor open() {
  constexpr uint64_t kNeeded = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                               UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_PAGEFAULT_FLAG_WP;
  constexpr uint64_t kAnyFile = 1 << 15;  // UFFD_FEATURE_WP_ASYNC, from Linux 6.7
  // Valgrind runs one thread at a time, and lets no other run while one is inside munmap. Before
  // Linux 5.15, probe() returns 0 as soon as the first of two concurrent unmaps has finished.
  const char* preload = std::getenv("LD_PRELOAD");
  const bool under_valgrind =
      preload != nullptr && std::strstr(preload, "vgpreload_core") != nullptr;
  if (under_valgrind || !sys::kernel_is_at_least(5, 15)) return Descriptor(-ENOSYS);
  for (const uint64_t features : {kNeeded | kAnyFile, kNeeded}) {
    Descriptor descriptor = create();
    if (!descriptor.valid()) return descriptor;
    uffdio_api handshake{.api = UFFD_API, .features = features, .ioctls = 0};
    if (sys::call(SYS_ioctl, descriptor.get(), UFFDIO_API, &handshake) == 0 &&
        probe(descriptor.get()) == 0) {
      return descriptor;
    }
  }
  return Descriptor(-EOPNOTSUPP);
}

}  // namespace pinwatch::userfaultfd
