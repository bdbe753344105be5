// Stops a thread at a system call, so that a race has the same order in every run.
#pragma once

#include <poll.h>
#include <sys/ioctl.h>

#include <future>

#include "base/linux/descriptor.h"
#include "tests/support/seccomp.h"

namespace pinwatch::test {

// Seccomp's user notification, which the headers of Linux 4.18 lack.
namespace notification {
struct Call {
  uint64_t id;
  uint32_t thread, flags;
  seccomp_data data;
};
struct Answer {
  uint64_t id;
  int64_t value;
  int32_t error;
  uint32_t flags;
};
inline constexpr uint32_t kAction = 0x7fc00000;
inline constexpr uint32_t kContinue = 1;
inline constexpr uint32_t kReceive = _IOWR('!', 0, Call);
inline constexpr uint32_t kSend = _IOWR('!', 1, Answer);
}  // namespace notification

// Runs `work` on another thread, and `meanwhile` on this one before the kernel begins the first
// call of that thread with this number and second argument. False if it made none. `work` must
// start no thread, which would inherit the filter.
template <class Work, class Meanwhile>
bool before_first_call(uint32_t number, uint32_t argument, Work work, Meanwhile meanwhile) {
  std::promise<int> opened;
  std::atomic<bool> done{false};
  const std::jthread other([&] {
    opened.set_value(
        install_filter(filter_with(number, 1, argument, notification::kAction), kNewListener));
    work();
    done = true;
  });
  const Descriptor calls(opened.get_future().get());
  bool was_held = false;
  while (!done) {
    pollfd waiting{.fd = calls.get(), .events = POLLIN, .revents = 0};
    if (poll(&waiting, 1, 1) != 1 || (waiting.revents & POLLIN) == 0) continue;
    notification::Call call{};
    must(ioctl(calls.get(), notification::kReceive, &call) == 0, "receiving a held call");
    if (!std::exchange(was_held, true)) meanwhile();
    notification::Answer answer{
        .id = call.id, .value = 0, .error = 0, .flags = notification::kContinue};
    must(ioctl(calls.get(), notification::kSend, &answer) == 0, "resuming a held call");
  }
  return was_held;
}

template <class Work, class Meanwhile>
bool before_first_ioctl(uint64_t request, Work work, Meanwhile meanwhile) {
  return before_first_call(SYS_ioctl, static_cast<uint32_t>(request), work, meanwhile);
}

}  // namespace pinwatch::test
