#include "base/threads.h"

#include <csignal>

#include "base/sys.h"

namespace pinwatch {
namespace {

// On the stack of the thread that starts another.
struct Launch {
  void (*run)();
  std::atomic<uint32_t> begun{0};
};

void* enter(void* argument) {
  auto& launch = *static_cast<Launch*>(argument);
  const auto run = launch.run;
  ++background_threads;
  launch.begun.store(1);  // pairs with the load in start_background_thread()
  sys::futex_wake(launch.begun);
  run();
  --background_threads;
  return nullptr;
}

}  // namespace

constinit std::atomic<int> background_threads{0};

bool start_background_thread(const char* name, void (*run)()) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  Launch launch{run};
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, enter, &launch) == 0;
  // AddressSanitizer allocates as a thread starts, and in GCC 12 does not lock its allocator around
  // fork. A caller that forked meanwhile would have a child that hangs.
  while (started && launch.begun.load() == 0) sys::futex_wait(launch.begun, 0);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (!started) return false;
  pthread_setname_np(thread, name);
  pthread_detach(thread);
  return true;
}

}  // namespace pinwatch
