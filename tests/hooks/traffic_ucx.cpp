#include "tests/hooks/traffic.h"
#include "tests/support/ucx_cache.h"

namespace pinwatch::test {

size_t send_from(void* buffer, size_t bytes) {
  static Ucx cache;
  static size_t registrations = 0;
  return registrations += cache.hits(buffer, bytes) ? 0 : 1;
}

}  // namespace pinwatch::test
