// pinwatch's cache over a protection domain.
#include <cstdio>
#include <pinwatch/pinwatch.hpp>
#include <vector>

#include "examples/loopback/verbs.h"

int main() try {
  const std::unique_ptr<loopback::Verbs> device = loopback::Verbs::open();
  if (device == nullptr) throw std::runtime_error("no RDMA device has an active port");
  pinwatch::Cache cache(device->domain());
  int wrong = 0;
  for (const char letter : {'a', 'b', 'c'}) {
    // So large that the allocator unmaps it, and maps the next in its place.
    const std::vector<char> block(64 << 20, letter);
    const std::span message = std::span(block).first(64 << 10);
    for (int send = 0; send < 4; ++send) {
      const pinwatch::Lease lease = cache.acquire(message);
      const std::string arrived = device->send(message.data(), message.size(), lease->lkey);
      wrong += arrived != std::string(message.size(), letter) ? 1 : 0;
    }
  }
  std::printf("12 messages, %lu registrations, %d wrong\n", cache.stats().registrations, wrong);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "verbs-cache: %s\n", error.what());
  return 2;
}
