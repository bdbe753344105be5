#include "base/threads.h"

#include <array>

#include "base/sys.h"

namespace pinwatch {
namespace {

// On the stack of the thread that starts another.
struct Launch {
  void (*run)();
  std::atomic<uint32_t> begun{0};
};

// A thread that can end and start again. An entry of another process was inherited through fork.
struct Restartable {
  std::atomic<int> process{0};
  const char* name = nullptr;
  void (*run)() = nullptr;
  void (*wake)() = nullptr;
  std::atomic<bool> running{false};
};
constinit std::array<Restartable, 8> restartable;
constinit std::atomic<bool> must_end{false};

template <class Visit>
void for_each_restartable(Visit visit) {
  for (Restartable& thread : restartable) {
    if (thread.process.load() == sys::process_id()) visit(thread);
  }
}

void remember(const char* name, void (*run)(), void (*wake)()) {
  for (Restartable& thread : restartable) {
    if (thread.process.exchange(sys::process_id()) == sys::process_id()) continue;
    thread.name = name;
    thread.run = run;
    thread.wake = wake;
    thread.running.store(true);
    return;
  }
}

void* enter(void* argument) {
  auto& launch = *static_cast<Launch*>(argument);
  const auto run = launch.run;
  ++background_threads;
  launch.begun.store(1);  // pairs with the load in start_background_thread()
  sys::futex_wake(launch.begun);
  run();
  --background_threads;
  if (!must_end.load()) return nullptr;
  for_each_restartable([&](Restartable& thread) {
    if (thread.run == run) thread.running.store(false);
  });
  return nullptr;
}

}  // namespace

constinit std::atomic<int> background_threads{0};

bool start_background_thread(const char* name, void (*run)(), void (*wake)()) {
  const NoSignals no_signals;
  Launch launch{run};
  pthread_t thread{};
  if (pthread_create(&thread, nullptr, enter, &launch) != 0) return false;
  // AddressSanitizer allocates as a thread starts, and in GCC 12 does not lock its allocator around
  // fork. A caller that forked meanwhile would have a child that hangs.
  while (launch.begun.load() == 0) sys::futex_wait(launch.begun, 0);
  pthread_setname_np(thread, name);
  pthread_detach(thread);
  if (wake != nullptr) remember(name, run, wake);
  return true;
}

bool background_threads_must_end() { return must_end.load(); }

void end_background_threads() {
  must_end.store(true);
  for_each_restartable([](Restartable& thread) {
    thread.wake();
    sys::poll_until(sys::kNever, [&] { return !thread.running.load(); });
  });
  must_end.store(false);
}

void restart_background_threads() {
  for_each_restartable([](Restartable& thread) {
    thread.running.store(start_background_thread(thread.name, thread.run));
    thread.wake();  // for work that came meanwhile
  });
}

}  // namespace pinwatch
