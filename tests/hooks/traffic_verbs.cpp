// An unmodified program, for the preload.
#include "tests/hooks/traffic.h"
#include "tests/support/memory.h"
#include "tests/support/pinning_verbs.h"

namespace pinwatch::test {

size_t send_from(void* buffer, size_t bytes) {
  static ibv_pd* const domain = pinning_verbs::open_domain();
  ibv_mr* const region = ibv_reg_mr(domain, buffer, bytes, unsigned{IBV_ACCESS_LOCAL_WRITE});
  must(region != nullptr && ibv_dereg_mr(region) == 0, "registering");
  return pinning_verbs::counts().registrations;
}

}  // namespace pinwatch::test
