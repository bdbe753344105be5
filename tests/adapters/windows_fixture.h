#pragma once

#include <optional>
#include <sstream>

#include "base/linux/descriptor.h"
#include "tests/generated/device.h"
#include "tests/support/peer.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/preloaded.h"
#include "tests/support/process.h"

namespace pinwatch::test {

using device::kernel_registrations;
using device::open_domain;
using Region = loopback::Owned<ibv_mr>;

constexpr unsigned kLocal = IBV_ACCESS_LOCAL_WRITE;
constexpr unsigned kRead = IBV_ACCESS_REMOTE_READ;
constexpr unsigned kWrite = kLocal | IBV_ACCESS_REMOTE_WRITE;
constexpr unsigned kAtomic = kLocal | IBV_ACCESS_REMOTE_ATOMIC;

inline std::string in_hex(uint64_t number) {
  std::ostringstream text;
  text << std::showbase << std::hex << number;
  return text.str();
}

// Each test has a child process to itself, which opens the device.
class Windows : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_IO_URING(); }

  template <class Body>
  void on_a_device(Body body, void (*prepare)() = nullptr) {
    in_child([&] {
      if (prepare != nullptr) prepare();
      domain = open_domain();
      pages.emplace(8);
      peer.emplace(domain);
      body();
    });
  }

  Region reg(void* address, size_t bytes, unsigned access) {
    Region region(ibv_reg_mr(domain, address, bytes, access), ibv_dereg_mr);
    must(region != nullptr, "ibv_reg_mr");
    return region;
  }

  // Both devices give a plain registration one key for both uses.
  bool gets_a_window(void* address, size_t bytes) {
    const Region region = reg(address, bytes, kWrite);
    return region->lkey != region->rkey;
  }

  void warm(void* address, size_t bytes) {
    reg(address, bytes, kWrite);
    must(gets_a_window(address, bytes), "getting a window");
  }

  ibv_pd* domain = nullptr;
  std::optional<Pages> pages;
  std::optional<Peer> peer;
};

}  // namespace pinwatch::test
