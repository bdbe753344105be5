// Uses a cache in the slow way that its argument names, once for each line of its input.
#include <pinwatch/pinwatch.h>

#include <iostream>
#include <string>
#include <utility>

#include "tests/support/memory.h"
#include "tests/support/null_backend.h"

namespace pinwatch::test {
namespace {

void be_slow(const std::string& how) {
  pinwatch_cache_options options{};
  options.size = sizeof(options);
  options.max_regions = 1;
  options.max_region_bytes = kMiB;
  pinwatch_cache* cache = nullptr;
  must(pinwatch_cache_open(&kNullBackend, &options, &cache) == 0, "opening a cache");
  const auto use = [&](void* buffer, size_t bytes) {
    pinwatch_lease lease{};
    must(pinwatch_acquire(cache, buffer, bytes, 0, &lease) == 0, "acquiring");  // the slow line
    pinwatch_release(&lease);
  };
  const Pages pages(2 * kMiB / kPage);
  char* buffer = how == "device" ? map(nullptr, kPage, kAnonymous, -1, PROT_NONE) : pages.at();
  if (how == "raw") {
    use(buffer, 1);
    raw_munmap(buffer, kPage);
    map_again(buffer, kPage);
  }
  std::thread([&] {
    std::array<char, 64> local{};
    size_t round = 0;
    char* block = nullptr;
    for (std::string line; std::getline(std::cin, line); std::cout << "done" << std::endl) {
      if (how == "full") buffer = pages.at(++round % 2 * 2);
      if (how == "freed") {
        free(std::exchange(block, nullptr));  // the freeing line
        buffer = block = static_cast<char*>(malloc(64 * kMiB));
      }
      use(how == "stack" ? local.data() : buffer, how == "large" ? 2 * kMiB : 1);
    }
    free(block);
  }).join();
}

}  // namespace
}  // namespace pinwatch::test

int main(int argc, char** argv) try {
  pinwatch::test::be_slow(argc > 1 ? argv[1] : "");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
