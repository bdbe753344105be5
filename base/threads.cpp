#include "base/threads.h"

#include <dlfcn.h>
#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cstdlib>
#include <mutex>

#include "base/containers/arena.h"
#include "base/linux/sys.h"
#include "base/loader/loaded_object.h"
#include "base/loader/loader_lock.h"
#include "base/scoped.h"

namespace pinwatch {
namespace {

// glibc takes the program's thread-local variables out of each stack. This gives their size, and
// that of the smallest stack.
using SmallestStack = size_t(const pthread_attr_t*);
constinit SmallestStack* smallest_stack = nullptr;

// The cores that the main thread had when the library was loaded.
using Cores = std::array<uint64_t, 128>;
constinit Cores cores_at_load{};

// The thread that starts ours may be a real-time poller that is bound to one core, or have the idle
// policy. Ours would then never run. Neither call is made needlessly, because a sandbox may kill
// for it.
void leave_the_starters_core_and_policy() {
  Cores own{};
  if (sys::call(SYS_sched_getaffinity, 0, sizeof(own), &own) > 0 && own != cores_at_load) {
    sys::call(SYS_sched_setaffinity, 0, sizeof(cores_at_load), &cores_at_load);
  }
  const sched_param no_priority{};
  if (const long policy = sys::call(SYS_sched_getscheduler, 0);
      policy == SCHED_FIFO || policy == SCHED_RR || policy == SCHED_IDLE) {
    sys::call(SYS_sched_setscheduler, 0, SCHED_OTHER, &no_priority);
  }
}

// After the main thread has called pthread_exit, the thread that takes glibc's count of threads to
// zero calls exit. Ours are taken out of that count, so that this is the program's last one.
constinit std::atomic<int> in_place_of_glibcs{1};
constinit std::atomic<int>* glibcs_count = &in_place_of_glibcs;

// glibc exports the count from 2.34. Before, libpthread passes it to libc in a table of functions,
// which lies right below the dynamic section. No other word there points at a variable.
void* find_glibcs_count() {
  void* count = dlsym(RTLD_DEFAULT, "__nptl_nthreads");
  while_objects([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    if (count != nullptr || !object.has_soname("libpthread.so.0")) return count == nullptr;
    const auto* const end = static_cast<void* const*>(object.dynamic_section());
    for (const auto* word = end - 1; object.contains(address_of(word), PF_W); --word) {
      if (*word > end && object.contains(address_of(*word), PF_W)) count = *word;
    }
    return false;
  });
  return count;
}

// Zero means that exit has begun, and then the count must never fall to zero again.
void add_to_glibcs_count() {
  if ((*glibcs_count)++ == 0) ++*glibcs_count;
}

// On the stack of the thread that starts another.
struct Launch {
  void (*run)(void*);
  void* argument;
  std::atomic<uint32_t> begun{0};  // enter() pairs with start_background_thread()
};

struct Thread {
  void (*run)() = nullptr;
  void (*wake)() = nullptr;
  std::atomic<bool> runs{false};
  std::atomic<bool> must_end{false};
  std::atomic<int> id{0};
};
struct Threads {
  std::mutex lock;  // held while one starts or ends; libraries with no checks::* link this file
  std::array<Thread, 4> by_role{};
  std::atomic<size_t> running{0};
};
PINWATCH_FORK_WIPED(Threads, threads);

Thread& thread_for(Role role) { return threads.by_role[static_cast<size_t>(role)]; }

void run_role(void* argument) {
  Thread& thread = *static_cast<Thread*>(argument);
  thread.id.store(sys::thread_id());
  thread.run();
  thread.runs.store(false);
}

// glibc is about to take the thread out of its count. It first runs the destructors that a backend
// has left, which may take long. The last round of those is left to the sanitizers. A later key's
// value would be allocated, and so give the thread a heap of 64 MiB.
constexpr pthread_key_t kKeysWithoutHeap = 32;
constinit pthread_key_t last_step = kKeysWithoutHeap;  // none
void leave(void* rounds) {
  const uintptr_t left = address_of(rounds);
  if (left > 1 && pthread_setspecific(last_step, pointer_to<void>(left - 1)) == 0) return;
  --threads.running;
  add_to_glibcs_count();
}

[[gnu::constructor(101)]] void load() {
  const SavedErrno saved;
  sys::call(SYS_sched_getaffinity, sys::process_id(), sizeof(cores_at_load), &cores_at_load);
  smallest_stack = reinterpret_cast<SmallestStack*>(dlsym(RTLD_DEFAULT, "__pthread_get_minstack"));
  if (void* const count = find_glibcs_count()) glibcs_count = static_cast<std::atomic<int>*>(count);
  pthread_key_create(&last_step, leave);
  dlerror();  // the program must not find our error there
}

void* enter(void* argument) {
  auto& launch = *static_cast<Launch*>(argument);
  const auto run = launch.run;
  void* const of_run = launch.argument;
  ++threads.running;
  leave_the_starters_core_and_policy();
  launch.begun.store(1);  // pairs with the load in start_background_thread()
  sys::futex_wake(launch.begun);
  const OurWork work;
  run(of_run);
  leave(pointer_to<void>(last_step < kKeysWithoutHeap ? PTHREAD_DESTRUCTOR_ITERATIONS : 1));
  return nullptr;
}

bool create(pthread_t& thread, Launch& launch, size_t stack) {
  pthread_attr_t smaller;
  pthread_attr_init(&smaller);
  size_t by_default = 0;
  pthread_attr_getstacksize(&smaller, &by_default);
  const size_t enough = smallest_stack != nullptr ? stack + smallest_stack(&smaller) : by_default;
  pthread_attr_setstacksize(&smaller, enough);
  const int error =
      pthread_create(&thread, enough < by_default ? &smaller : nullptr, enter, &launch);
  pthread_attr_destroy(&smaller);
  return error == 0;
}

}  // namespace

bool start_background_thread(const char* name, void (*run)(void*), void* argument, size_t stack) {
  const NoSignals no_signals;
  Launch launch{run, argument};
  pthread_t thread{};
  // The starter may be one of ours, beside which the program's last thread can end meanwhile.
  add_to_glibcs_count();
  const bool has_started = create(thread, launch, stack);
  const int added = has_started ? 2 : 1;
  if (glibcs_count->fetch_sub(added) == added) std::exit(0);
  if (!has_started) return false;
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

// The worker calls the backends, whose stack is a large part of the first cache's address space.
bool start_thread(Role role, void (*run)(), void (*wake)()) {
  constexpr std::array kNames{"pinwatch-tidy", "pinwatch-reader", "pinwatch-events",
                              "pinwatch-trace"};
  constexpr size_t kWorkerStack = size_t{5} << 18;
  Thread& thread = thread_for(role);
  if (thread.runs.load()) return true;
  const CallerState caller;
  const std::lock_guard guard(threads.lock);
  if (thread.runs.exchange(true)) return true;
  thread.run = run;
  thread.wake = wake;
  thread.id.store(0);
  const bool has_started =
      start_background_thread(kNames.at(static_cast<size_t>(role)), run_role, &thread,
                              role == Role::kWorker ? kWorkerStack : kSmallStack);
  if (!has_started) thread.runs.store(false);
  return has_started;
}

bool thread_runs(Role role) { return thread_for(role).runs.load(); }

bool thread_must_end(Role role) { return thread_for(role).must_end.load(); }

// There is a timeout, because the thread may be in a callback that wants a lock of our caller's.
// The kernel counts a thread for a moment after it has returned.
bool end_thread(Role role) {
  Thread& thread = thread_for(role);
  const std::lock_guard guard(threads.lock);
  if (!thread.runs.load()) return false;
  thread.must_end.store(true);
  thread.wake();
  const bool has_ended = sys::poll_until(5 * sys::kSecond, [&] { return !thread.runs.load(); });
  thread.must_end.store(false);
  if (has_ended) sys::poll_until(sys::kSecond, [&] { return !sys::thread_exists(thread.id); });
  return has_ended;
}

uint32_t pause_threads(std::initializer_list<Role> roles) {
  uint32_t paused = 0;
  for (const Role role : roles) paused |= (end_thread(role) ? 1U : 0U) << static_cast<int>(role);
  return paused;
}

void resume_threads(uint32_t paused) {
  for (; paused != 0; paused &= paused - 1) {
    const auto role = static_cast<Role>(std::countr_zero(paused));
    start_thread(role, thread_for(role).run, thread_for(role).wake);
  }
}

size_t count_our_threads() { return threads.running.load(); }

// The folder has a link for each thread, and the two of any folder.
size_t count_threads() {
  struct stat folder {};
  const long error = sys::call(SYS_newfstatat, AT_FDCWD, "/proc/self/task", &folder, 0);
  return error == 0 ? folder.st_nlink - 2 : 0;
}

// The kernel also counts its own threads, another copy's, and one of ours that is just ending.
bool is_alone_with_our_threads() {
  const auto counts_agree = [] { return count_threads() == count_our_threads() + 1; };
  return count_our_threads() != 0 && glibcs_count->load() == 1 &&
         sys::thread_id() == sys::process_id() &&
         sys::poll_until(10 * sys::kMillisecond, counts_agree);
}

}  // namespace pinwatch
