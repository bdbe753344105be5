// A plain verbs program for test_summary.py. It registers one buffer five times with local rights
// and another five times with remote ones, unmaps both while the second is registered, and changes
// its folder.
#include <unistd.h>

#include "tests/generated/device.h"
#include "tests/support/memory.h"

namespace pinwatch::test {
namespace {

int run() {
  ibv_pd* const domain = device::open_domain();
  char* const buffers = map(nullptr, 4 * kPage);
  const auto reg = [&](size_t page, unsigned access) {
    ibv_mr* const region = ibv_reg_mr(domain, buffers + page * kPage, kPage, access);
    must(region != nullptr, "ibv_reg_mr");
    return region;
  };
  for (int round = 0; round < 5; ++round) ibv_dereg_mr(reg(0, IBV_ACCESS_LOCAL_WRITE));
  for (int round = 0; round < 4; ++round) ibv_dereg_mr(reg(2, IBV_ACCESS_REMOTE_READ));
  ibv_mr* const last = reg(2, IBV_ACCESS_REMOTE_READ);
  munmap(buffers, 4 * kPage);
  return ibv_dereg_mr(last) != 0 || chdir("/") != 0 ? 1 : 0;
}

}  // namespace
}  // namespace pinwatch::test

// NOLINTNEXTLINE(bugprone-exception-escape): a failed step ends the program
int main() { return pinwatch::test::run(); }
