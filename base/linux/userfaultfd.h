// The kernel's userfaultfd interface, with no policy. The event source and `pinwatch doctor` use
// it.
#pragma once

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>

#include <span>

#include "base/linux/descriptor.h"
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
  linux_abi::UffdWriteProtect empty{};
  const int result = sys::status(SYS_ioctl, descriptor, linux_abi::kUffdWriteProtect, &empty);
  if (result == -EINVAL) return 0;
  return result == -EAGAIN ? result : -EBADF;
}

// Returns the part of `room` that it filled. The threads that caused these events go on at once.
inline std::span<uffd_msg> read(int descriptor, std::span<uffd_msg> room) {
  const long bytes = sys::call(SYS_read, descriptor, room.data(), room.size_bytes());
  return room.first(bytes > 0 ? static_cast<size_t>(bytes) / sizeof(uffd_msg) : 0);
}

// Returns a non-blocking descriptor that reports unmaps, discards and moves, if the kernel is to be
// believed. Its error is -EOPNOTSUPP if the kernel has userfaultfd, but not those features.
Descriptor open();

// In the order in which they are made.
enum class Trial : uint8_t {
  kOpen,             // the system call or /dev/userfaultfd gives a descriptor
  kWriteProtection,  // pages can be registered in the one mode that sends us no faults
  kThreads,          // there is room for the other trials, and threads run during a system call
  kEvents,           // an unmap, a discard and a move each raise an event
  kProbe,  // probe() is busy until each of two concurrent unmaps has been read, as from Linux 5.15
  kPassed,
};

// Tries the descriptor or the error that open() gave, on pages and threads of its own. It leaves
// the descriptor as it was.
Trial first_failed_trial(int descriptor);

}  // namespace pinwatch::userfaultfd
