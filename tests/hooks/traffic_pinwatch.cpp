#include "tests/hooks/traffic.h"
#include "tests/support/memory.h"
#include "tests/support/null_backend.h"

namespace pinwatch::test {

size_t send_from(void* buffer, size_t bytes) {
  static pinwatch_cache* cache = nullptr;
  if (cache == nullptr) must(pinwatch_cache_open(&kNullBackend, nullptr, &cache) == 0, "opening");
  pinwatch_lease lease{};
  must(pinwatch_acquire(cache, buffer, bytes, PINWATCH_LOCAL_WRITE, &lease) == 0, "acquiring");
  pinwatch_release(&lease);
  pinwatch_stats stats{};
  stats.size = sizeof(stats);
  pinwatch_cache_stats(cache, &stats);
  return stats.registrations;
}

}  // namespace pinwatch::test
