#include "runtime/fork_pins.h"

#include <malloc.h>
#include <pthread.h>

#include "base/scoped.h"
#include "runtime/pin_budget.h"
#include "runtime/worker.h"

extern "C" [[gnu::weak, gnu::visibility("default")]] int mi_version();

namespace pinwatch::fork_pins {

PINWATCH_FORK_WIPED(std::atomic<size_t>, caches);

namespace {

PINWATCH_FORK_WIPED(std::atomic<int>, forks);  // before_fork() pairs with is_forking()

// fork holds every lock of glibc's malloc, so another thread can change only the fastbins, which
// have none. Without them the child's heap is whole, whatever is pinned. They stay off, because a
// free that has already chosen a fastbin would go on during the next fork.
void turn_off_fastbins() {
  static constinit std::atomic<bool> are_off{false};
  if (!are_off.load()) mallopt(M_MXFAST, 0);
  are_off.store(true);
}

// The worker thread deregisters, and the wait has a timeout, because this thread may hold a lock
// that a backend wants. It may also be a signal handler that has interrupted a holder of one of
// our locks, which a complete round of the worker rules out.
void before_fork() {
  ++forks;
  if (caches.load() == 0) return;
  const CallerState caller;
  bool is_clear = pin_budget::wait_for_deregistrations();
  if (is_clear) {
    worker::for_each_task(
        [&](worker::Task& task) { is_clear &= task.finish_unpinning_for_fork(); });
  }
  if (!is_clear) turn_off_fastbins();
}

[[gnu::constructor(104)]] void load() {
  pthread_atfork(
      before_fork, [] { --forks; }, nullptr);
}

}  // namespace

// Any thread can free one of mimalloc's blocks without a lock, and that cannot be turned off.
bool heap_survives_extra_pins() { return &mi_version == nullptr; }

bool is_forking() { return forks.load() > 0; }

}  // namespace pinwatch::fork_pins
