// Prints how many registrations 200 steps take, for each kind of buffer on each kind of thread.
#include "tests/hooks/traffic.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "tests/support/memory.h"

namespace pinwatch::test {
namespace {

constexpr size_t kBytes = 20 * kKiB;
constexpr int kSteps = 200;

// A halo exchange, which allocates its two buffers at each step.
void heap() {
  for (int step = 0; step < kSteps; ++step) {
    const std::array blocks{std::malloc(kBytes), std::malloc(kBytes)};
    for (void* block : blocks) send_from(block, kBytes);
    for (void* block : blocks) std::free(block);
  }
}

// It has other pages at each twentieth step, so a cache that is right registers ten times.
void mapped() {
  const Pages pages(kBytes / kPage + 1);
  for (int step = 0; step < kSteps; ++step) {
    if (step % 20 == 0) {
      munmap(pages.at(), pages.bytes());
      map_again(pages.at(), pages.bytes());
    }
    send_from(pages.at(), kBytes);
  }
}

void stack() {
  std::array<char, kBytes> local{};
  for (int step = 0; step < kSteps; ++step) send_from(local.data(), local.size());
}

void in_data() {
  static std::array<std::array<char, 8 * kBytes>, 2> zeroed;
  static std::array<std::array<char, 8 * kBytes>, 2> initialised{{{1}}};
  static size_t turn = 0;
  for (int step = 0; step < kSteps; ++step) {
    send_from(zeroed.at(turn).data(), kBytes);
    send_from(initialised.at(turn).data(), kBytes);
  }
  ++turn;
}

}  // namespace
}  // namespace pinwatch::test

// The argument is a symbol that the intended allocator defines.
extern "C" [[gnu::visibility("default")]] int run(int /*argc*/, char** argv) {
  using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)
  if (dlsym(RTLD_DEFAULT, argv[1]) == nullptr) return 1;
  const Pages counter(1);
  for (const auto& kind :
       {std::pair("heap", &heap), {"mapped", mapped}, {"stack", stack}, {"static", in_data}}) {
    for (const bool on_main : {true, false}) {
      const size_t before = send_from(counter.at(), 1);
      on_main ? kind.second() : std::thread(kind.second).join();
      std::printf("%s,%s %zu\n", kind.first, on_main ? "main" : "other",
                  send_from(counter.at(), 1) - before);
    }
  }
  return 0;
}
