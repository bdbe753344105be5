#include "tests/generated/device.h"
#include "tests/support/pinning_verbs.h"

namespace pinwatch::test::device {

ibv_pd* domain() {
  static ibv_pd* const opened = pinning_verbs::open_domain();
  return opened;
}

std::string send(const void* address, size_t length, uint32_t key) {
  return pinning_verbs::read(address, length, key);
}

uint32_t number_of(const ibv_mr& newest) { return newest.lkey >> 8; }

}  // namespace pinwatch::test::device
