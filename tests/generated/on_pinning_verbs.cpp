#include "tests/generated/device.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/strict_windows.h"

namespace pinwatch::test::device {

ibv_pd* open_domain() {
  strict_windows::traits.max_windows = 1 << 20;
  return pinning_verbs::open_domain();
}

std::string send(const void* address, size_t length, uint32_t key) {
  return pinning_verbs::read(address, length, key);
}

size_t kernel_registrations() { return pinning_verbs::counts().registrations; }

}  // namespace pinwatch::test::device
