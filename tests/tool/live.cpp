// A process with a cache, for the tool to attach to. For each number on its input it maps that many
// buffers, acquires each ten times and unmaps it, and then says "done".
#include <iostream>

#include "tests/support/fake_device.h"

int main() try {
  using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)
  FakeCache cache;
  const Pages kept(4);
  cache.key(kept.at(), kept.bytes());
  std::cout << "done" << std::endl;
  for (long buffers = 0; std::cin >> buffers; std::cout << "done" << std::endl) {
    for (; buffers > 0; --buffers) {
      char* buffer = map(nullptr, kPage);
      for (int use = 0; use < 10; ++use) cache.key(buffer);
      munmap(buffer, kPage);  // the guilty line
    }
    pinwatch_fence(cache);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
