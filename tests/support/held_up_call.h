// Stops a thread at a system call, so that a race has the same order in every run.
#pragma once

#include <poll.h>
#include <sys/ioctl.h>

#include <future>

#include "base/descriptor.h"
#include "tests/support/seccomp.h"

namespace pinwatch::test {

// Runs `work` on another thread, and `meanwhile` on this one before the kernel begins the first
// ioctl of that thread with this request. False if it made none. `work` must start no thread,
// which would inherit the filter.
template <class Work, class Meanwhile>
bool before_first_ioctl(uint32_t request, Work work, Meanwhile meanwhile) {
  std::promise<int> opened;
  std::atomic<bool> done{false};
  const std::jthread other([&] {
    opened.set_value(install_filter(filter_with(SYS_ioctl, 1, request, SECCOMP_RET_USER_NOTIF),
                                    SECCOMP_FILTER_FLAG_NEW_LISTENER));
    work();
    done = true;
  });
  const Descriptor calls(opened.get_future().get());
  bool was_held = false;
  while (!done) {
    pollfd waiting{.fd = calls.get(), .events = POLLIN, .revents = 0};
    if (poll(&waiting, 1, 1) != 1 || (waiting.revents & POLLIN) == 0) continue;
    seccomp_notif call{};
    must(ioctl(calls.get(), SECCOMP_IOCTL_NOTIF_RECV, &call) == 0, "receiving a held call");
    if (!std::exchange(was_held, true)) meanwhile();
    seccomp_notif_resp answer{
        .id = call.id, .val = 0, .error = 0, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    must(ioctl(calls.get(), SECCOMP_IOCTL_NOTIF_SEND, &answer) == 0, "resuming a held call");
  }
  return was_held;
}

}  // namespace pinwatch::test
