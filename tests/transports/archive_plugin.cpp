// A transport's plugin that links libpinwatch.a. A static initialiser opens its cache.
#include <pinwatch/pinwatch.h>

#include <cstring>
#include <exception>

#include "examples/loopback/io_uring.h"

namespace {

struct Transport {
  loopback::IoUring ring;
  pinwatch_cache* cache = nullptr;
  char stamp = 0;
};

Transport* open_transport() noexcept try {
  auto* const opened = new Transport;
  return pinwatch_cache_open_io_uring(opened->ring.descriptor(), nullptr, &opened->cache) == 0
             ? opened
             : nullptr;
} catch (const std::exception&) {
  return nullptr;
}

Transport* const kTransport = open_transport();

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

bool has_cache() { return kTransport != nullptr; }
int features() { return pinwatch_features(); }
const void* own_copy() { return reinterpret_cast<const void*>(&pinwatch_acquire); }

// Whether new bytes arrive through the pinned pages.
bool delivers(char* buffer, size_t bytes) {
  std::memset(buffer, ++kTransport->stamp, bytes);
  pinwatch_lease lease;
  if (pinwatch_acquire(kTransport->cache, buffer, bytes, 0, &lease) != 0) return false;
  const bool is_right =
      kTransport->ring.send(buffer, bytes, lease.region->lkey) == std::string_view(buffer, bytes);
  pinwatch_release(&lease);
  return is_right;
}

uint64_t hits() {
  pinwatch_stats stats{};
  stats.size = sizeof(stats);
  pinwatch_cache_stats(kTransport->cache, &stats);
  return stats.hits;
}
}
#pragma GCC visibility pop
