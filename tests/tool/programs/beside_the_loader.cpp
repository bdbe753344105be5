// Leaks a registration that it makes while another thread forks, or holds the lock of the loader's
// list. The unwinder needs that lock. The libibverbs is simulated.
//
//   beside-the-loader fork|list
#include <link.h>
#include <sys/wait.h>

#include <atomic>
#include <string_view>
#include <thread>

#include "tests/sanitizer/common.h"
#include "tests/support/pinning_verbs.h"

namespace {

std::atomic<bool> has_begun{false};

void linger() {
  has_begun = true;
  usleep(200'000);
}

// A handler that is registered before pinwatch's runs after it, when the fork has begun.
[[gnu::used, gnu::section(".preinit_array")]] void (*const add_handler)() = [] {
  pthread_atfork(linger, nullptr, nullptr);
};

void fork_once() {
  if (fork() == 0) _exit(0);
  wait(nullptr);
}

void hold_the_list() {
  dl_iterate_phdr([](dl_phdr_info*, size_t, void*) { return linger(), 1; }, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  need(argc == 2);
  ibv_pd* const domain = pinwatch::test::pinning_verbs::open_domain();
  char* const buffer = map_pages(kSmall);
  // What only the first registration does must not outlast the other thread.
  ibv_dereg_mr(ibv_reg_mr(domain, map_pages(kSmall), kSmall, 0));
  const std::jthread other(std::string_view(argv[1]) == "fork" ? fork_once : hold_the_list);
  while (!has_begun) sched_yield();
  need(ibv_reg_mr(domain, buffer, kSmall, 0) != nullptr);
}
