// Registers its pools with remote rights, as a job does that starts, and then has only hits. It
// ends with its input. The libibverbs is simulated.
#include <iostream>

#include "tests/sanitizer/common.h"
#include "tests/support/pinning_verbs.h"

int main() {
  ibv_pd* const domain = pinwatch::test::pinning_verbs::open_domain();
  const unsigned remote = IBV_ACCESS_REMOTE_READ;
  for (int pool = 0; pool < 100; ++pool) {
    need(ibv_reg_mr(domain, map_pages(kSmall), kSmall, remote) != nullptr);
  }
  char* const buffer = map_pages(kSmall);
  for (int round = 0; round < 3000; ++round) ibv_dereg_mr(ibv_reg_mr(domain, buffer, kSmall, 0));
  std::cout << "ready" << std::endl;
  std::cin.get();
}
