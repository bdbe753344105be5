#pragma once

#include <gtest/gtest.h>
#include <pinwatch/pinwatch.h>
#include <poll.h>

#include <vector>

#include "tests/support/memory.h"

namespace pinwatch::test {

class Notifier {
 public:
  Notifier() {
    errno = -pinwatch_notifier_open(&notifier_);
    must(errno == 0, "pinwatch_notifier_open");
  }
  ~Notifier() { pinwatch_notifier_close(notifier_); }
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;

  operator pinwatch_notifier*() const { return notifier_; }  // NOLINT(google-explicit-constructor)

  [[nodiscard]] std::vector<pinwatch_event> read() const {
    std::vector<pinwatch_event> events(256);
    const int count = pinwatch_read(notifier_, events.data(), events.size());
    EXPECT_GE(count, 0);
    events.resize(static_cast<size_t>(std::max(count, 0)));
    return events;
  }

  [[nodiscard]] pinwatch_event only_event() const {
    const std::vector<pinwatch_event> events = read();
    EXPECT_EQ(events.size(), 1U);
    return events.empty() ? pinwatch_event{} : events[0];
  }

  [[nodiscard]] bool readable(int milliseconds = 0) const {
    pollfd waiting{pinwatch_notifier_fd(notifier_), POLLIN, 0};
    return poll(&waiting, 1, milliseconds) == 1;
  }

 private:
  pinwatch_notifier* notifier_ = nullptr;
};

}  // namespace pinwatch::test
