#include "base/threads.h"

#include <dlfcn.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>

#include "base/linux/sys.h"
#include "base/scoped.h"

namespace pinwatch {
namespace {

constexpr size_t kLargestStack = size_t{8} << 20;

// glibc takes the program's thread-local variables out of each stack. This gives their size, and
// that of the smallest stack.
using SmallestStack = size_t(const pthread_attr_t*);
constinit SmallestStack* smallest_stack = nullptr;

// The cores that the main thread had when the library was loaded.
using Cores = std::array<uint64_t, 128>;
constinit Cores cores_at_load{};

// The thread that starts ours may be a real-time poller that is bound to one core. Ours would then
// never run. Neither call is made needlessly, because a sandbox may kill for it.
void leave_the_starters_core_and_policy() {
  Cores own{};
  if (sys::call(SYS_sched_getaffinity, 0, sizeof(own), &own) > 0 && own != cores_at_load) {
    sys::call(SYS_sched_setaffinity, 0, sizeof(cores_at_load), &cores_at_load);
  }
  const sched_param no_priority{};
  if (const long policy = sys::call(SYS_sched_getscheduler, 0);
      policy == SCHED_FIFO || policy == SCHED_RR) {
    sys::call(SYS_sched_setscheduler, 0, SCHED_OTHER, &no_priority);
  }
}

[[gnu::constructor(101)]] void load() {
  const SavedErrno saved;
  sys::call(SYS_sched_getaffinity, sys::process_id(), sizeof(cores_at_load), &cores_at_load);
  smallest_stack = reinterpret_cast<SmallestStack*>(dlsym(RTLD_DEFAULT, "__pthread_get_minstack"));
  if (smallest_stack == nullptr) dlerror();
}

// On the stack of the thread that starts another.
struct Launch {
  void (*run)(void*);
  void* argument;
  std::atomic<uint32_t> begun{0};  // enter() pairs with start_background_thread()
};

// A thread that can end and start again.
struct Restartable {
  const char* name = nullptr;
  void (*run)() = nullptr;
  void (*wake)() = nullptr;
  std::atomic<bool> running{false};  // enter() pairs with end_background_threads()
};
constinit std::array<Restartable, 8> restartable;
constinit std::atomic<size_t> restartable_count{0};  // publishes nothing
constinit std::atomic<bool> must_end{false};         // publishes nothing

std::span<Restartable> restartable_threads() {
  return std::span(restartable).first(std::min(restartable_count.load(), restartable.size()));
}

void remember(const char* name, void (*run)(), void (*wake)()) {
  const size_t index = restartable_count++;
  if (index >= restartable.size()) return;
  restartable[index].name = name;
  restartable[index].run = run;
  restartable[index].wake = wake;
  restartable[index].running.store(true);
}

void* enter(void* argument) {
  auto& launch = *static_cast<Launch*>(argument);
  const auto run = launch.run;
  void* const of_run = launch.argument;
  ++background_threads;
  leave_the_starters_core_and_policy();
  launch.begun.store(1);  // pairs with the load in start_background_thread()
  sys::futex_wake(launch.begun);
  run(of_run);
  --background_threads;
  if (!must_end.load()) return nullptr;
  for (Restartable& thread : restartable_threads()) {
    if (reinterpret_cast<void*>(thread.run) == of_run) thread.running.store(false);
  }
  return nullptr;
}

}  // namespace

constinit std::atomic<int> background_threads{0};  // publishes nothing

bool create_own_thread(pthread_t& thread, void* (*routine)(void*), void* argument) {
  pthread_attr_t smaller;
  pthread_attr_init(&smaller);
  size_t by_default = 0;
  pthread_attr_getstacksize(&smaller, &by_default);
  const size_t enough =
      smallest_stack != nullptr ? kLargestStack + smallest_stack(&smaller) : by_default;
  pthread_attr_setstacksize(&smaller, enough);
  const int error =
      pthread_create(&thread, enough < by_default ? &smaller : nullptr, routine, argument);
  pthread_attr_destroy(&smaller);
  return error == 0;
}

bool start_background_thread(const char* name, void (*run)(), void (*wake)()) {
  const auto call = [](void* function) { reinterpret_cast<void (*)()>(function)(); };
  if (!start_background_thread(name, call, reinterpret_cast<void*>(run))) return false;
  if (wake != nullptr) remember(name, run, wake);
  return true;
}

bool start_background_thread(const char* name, void (*run)(void*), void* argument) {
  const NoSignals no_signals;
  Launch launch{run, argument};
  pthread_t thread{};
  if (!create_own_thread(thread, enter, &launch)) return false;
  // AddressSanitizer allocates as a thread starts, and in GCC 12 does not lock its allocator around
  // fork. A caller that forked meanwhile would have a child that hangs.
  while (launch.begun.load() == 0) sys::futex_wait(launch.begun, 0);
  pthread_setname_np(thread, name);
  pthread_detach(thread);
  return true;
}

void make_own_heap() {
  void* volatile block = std::malloc(1);
  std::free(block);
}

bool background_threads_must_end() { return must_end.load(); }

// There is a timeout, because a thread may be inside a callback that wants a lock of our caller's.
bool end_background_threads() {
  must_end.store(true);
  const bool ended = std::ranges::all_of(restartable_threads(), [](Restartable& thread) {
    thread.wake();
    return sys::poll_until(5 * sys::kSecond, [&] { return !thread.running.load(); });
  });
  must_end.store(false);
  return ended;
}

void restart_background_threads() {
  for (Restartable& thread : restartable_threads()) {
    if (thread.running.load()) continue;
    thread.running.store(start_background_thread(thread.name, thread.run));
    thread.wake();  // for work that came meanwhile
  }
}

void forget_background_threads() {
  background_threads.store(0);
  restartable_count.store(0);
}

}  // namespace pinwatch
