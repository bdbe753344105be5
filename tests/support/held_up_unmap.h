#pragma once

#include <poll.h>

#include "base/linux/userfaultfd.h"
#include "tests/support/memory.h"

namespace pinwatch::test {

// A munmap of another thread's that has freed its address, and does not return until end(). The
// kernel holds it for a userfaultfd whose event nobody reads.
class HeldUpUnmap {
 public:
  HeldUpUnmap(char* start, size_t bytes) {
    must(userfaultfd::add(events_.get(), Range::clamped(address_of(start), bytes)) == 0,
         "userfaultfd");
    thread_ = std::jthread([=] { munmap(start, bytes); });
    pollfd waiting{.fd = events_.get(), .events = POLLIN, .revents = 0};
    must(poll(&waiting, 1, 30000) == 1, "waiting for the unmap");
  }

  void end() {
    events_ = Descriptor();
    thread_.join();
  }

 private:
  std::jthread thread_;
  Descriptor events_ = userfaultfd::open();
};

}  // namespace pinwatch::test
