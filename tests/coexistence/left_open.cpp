// A correct program for LeakSanitizer. It ends with its regions, its domain and its cache open, and
// holds a pointer to each. So does its child. It takes these words, and does them in order:
//
//   verbs     registers on the simulated device, with or without the preload
//   windows   checks that the last of those registrations has got a window
//   cache     uses a cache whose backend allocates
//   fork      waits for a child that exits
//   leak      loses a block of 1,234 bytes
#include <pinwatch/pinwatch.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <span>
#include <string_view>

#include "tests/generated/device.h"
#include "tests/support/memory.h"

namespace pinwatch::test {

// The only pointers to the buffers, the domain and the backend's context lie behind these.
ibv_mr *cached, *guarded, *under_a_window;
pinwatch_cache* cache;

namespace {

constexpr size_t kBytes = 1 << 16;
constexpr unsigned kLocal = IBV_ACCESS_LOCAL_WRITE;
constexpr unsigned kRemote = kLocal | IBV_ACCESS_REMOTE_WRITE;

ibv_mr* register_again(ibv_pd* domain, unsigned access, int times) {
  void* const buffer = std::calloc(1, kBytes);
  while (--times != 0) ibv_dereg_mr(ibv_reg_mr(domain, buffer, kBytes, access));
  return ibv_reg_mr(domain, buffer, kBytes, access);
}

void use_verbs() {
  ibv_pd* const domain = device::open_domain();
  cached = register_again(domain, kLocal, 3);
  guarded = register_again(domain, kRemote, 1);
  under_a_window = register_again(domain, kRemote, 3);
  ibv_dereg_mr(ibv_reg_mr(domain, map(nullptr, kPage), kPage, kLocal));
}

void use_a_cache() {
  pinwatch_backend backend{};
  backend.size = sizeof(backend);
  backend.context = std::malloc(24);
  backend.register_range = [](void*, pinwatch_region* region) {
    region->handle = std::malloc(40);
    return 0;
  };
  backend.deregister = [](void*, const pinwatch_region* region) {
    std::free(region->handle);
    return 0;
  };
  static pinwatch_lease lease;
  must(pinwatch_cache_open(&backend, nullptr, &cache) == 0 &&
           pinwatch_acquire(cache, map(nullptr, kPage), 1, 0, &lease) == 0 &&
           pinwatch_start_acquire(cache, map(nullptr, kPage), 1, 0, 1, nullptr, 0) == 0,
       "using the cache");
  pollfd completions{pinwatch_completion_fd(cache), POLLIN, 0};
  must(poll(&completions, 1, -1) == 1, "poll");
}

bool has_a_clean_child() {
  const pid_t child = fork();
  if (child == 0) std::exit(0);
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

int run(std::span<char*> words) {
  static void* volatile lost;
  for (const std::string_view word : words) {
    if (word == "verbs") use_verbs();
    if (word == "windows" && under_a_window->lkey == under_a_window->rkey) return 2;
    if (word == "cache") use_a_cache();
    if (word == "fork" && !has_a_clean_child()) return 3;
    if (word == "leak") lost = std::malloc(1234);
    if (lost != nullptr) lost = nullptr;
  }
  return 0;
}

}  // namespace
}  // namespace pinwatch::test

// NOLINTNEXTLINE(bugprone-exception-escape): a failed step ends the program
int main(int count, char** words) { return pinwatch::test::run({words + 1, words + count}); }
