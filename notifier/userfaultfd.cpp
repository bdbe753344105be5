#include "notifier/userfaultfd.h"

#include <linux/ioctl.h>
#include <linux/userfaultfd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/kernel_version.h"
#include "base/sys.h"

namespace pinwatch::notifier::userfaultfd {
namespace {

constexpr uint64_t kNeeded = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                             UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_PAGEFAULT_FLAG_WP;
// UFFD_FEATURE_WP_ASYNC, of Linux 6.7. With it mappings of any file can be registered.
constexpr uint64_t kAnyMapping = 1 << 15;

// Before Linux 5.15 the first of two concurrent releases to finish makes the probe look quiet.
bool probe_can_be_trusted() { return kernel_is_at_least(5, 15); }

// Valgrind runs one thread at a time, and lets none run while another is inside munmap.
bool under_valgrind() {
  const char* preload = std::getenv("LD_PRELOAD");
  return preload != nullptr && std::strstr(preload, "vgpreload_core") != nullptr;
}

Descriptor create() {
  constexpr int kFlags = O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY;
  Descriptor descriptor(sys::status(SYS_userfaultfd, kFlags));
  if (descriptor.valid()) return descriptor;
  const Descriptor device = Descriptor::open("/dev/userfaultfd", O_RDWR);
  return Descriptor(sys::status(SYS_ioctl, device.get(), USERFAULTFD_IOC_NEW, kFlags));
}

Change to_change(const uffd_msg& message) {
  Change change{.range = {message.arg.remove.start, message.arg.remove.end},
                .cause = PINWATCH_UNMAPPED,
                .source = PINWATCH_FROM_KERNEL,
                .certain = true};
  if (message.event == UFFD_EVENT_REMAP) {
    change.range = Range::clamped(message.arg.remap.from, message.arg.remap.len);
    change.cause = PINWATCH_MOVED;
    change.moved_to = message.arg.remap.to;
  } else if (message.event == UFFD_EVENT_REMOVE) {
    change.cause = PINWATCH_DISCARDED;
    change.certain = false;  // MADV_FREE, which keeps pinned pages, looks the same
  }
  return change;
}

}  // namespace

Descriptor open() {
  if (!probe_can_be_trusted() || under_valgrind()) return Descriptor(-ENOSYS);
  for (const uint64_t features : {kNeeded | kAnyMapping, kNeeded}) {
    Descriptor descriptor = create();
    if (!descriptor.valid()) return descriptor;
    uffdio_api handshake{.api = UFFD_API, .features = features, .ioctls = 0};
    if (sys::call(SYS_ioctl, descriptor.get(), UFFDIO_API, &handshake) == 0 &&
        probe(descriptor.get()) == Probe::kQuiet) {
      return descriptor;
    }
  }
  return Descriptor(-EOPNOTSUPP);
}

int add(int descriptor, Range pages) {
  uffdio_register request{
      .range = {pages.start, pages.size()}, .mode = UFFDIO_REGISTER_MODE_WP, .ioctls = 0};
  return sys::status(SYS_ioctl, descriptor, UFFDIO_REGISTER, &request);
}

int remove(int descriptor, Range pages) {
  uffdio_range request{pages.start, pages.size()};
  return sys::status(SYS_ioctl, descriptor, UFFDIO_UNREGISTER, &request);
}

// The kernel looks for a change under way before it looks at the argument, and takes no lock.
Probe probe(int descriptor) {
  uffdio_writeprotect empty{};
  switch (sys::status(SYS_ioctl, descriptor, UFFDIO_WRITEPROTECT, &empty)) {
    case -EINVAL:
      return Probe::kQuiet;
    case -EAGAIN:
      return Probe::kBusy;
    default:
      return Probe::kLost;
  }
}

std::span<Change> read(int descriptor, std::span<Change> changes) {
  std::array<uffd_msg, 16> messages{};
  const size_t room = std::min(messages.size(), changes.size());
  const long bytes = sys::call(SYS_read, descriptor, messages.data(), room * sizeof(uffd_msg));
  const size_t count = bytes > 0 ? static_cast<size_t>(bytes) / sizeof(uffd_msg) : 0;
  std::transform(messages.begin(), messages.begin() + count, changes.begin(), to_change);
  return changes.first(count);
}

}  // namespace pinwatch::notifier::userfaultfd
