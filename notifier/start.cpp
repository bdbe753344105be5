// Finds out which event sources this process has, and starts and ends them and our threads.
#include "notifier/notifier.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "base/leak_checker.h"
#include "base/linux/kernel_trials.h"
#include "base/linux/mapping_probes.h"
#include "base/linux/module.h"
#include "base/loader/loader.h"
#include "base/loader/search_order.h"
#include "base/threads.h"
#include "notifier/gpu/gpu.h"
#include "notifier/gpu/interception.h"
#include "notifier/hook_status.h"
#include "notifier/hooked_call.h"
#include "notifier/registry.h"
#include "notifier/userfaultfd/whole_mappings.h"
#include "runtime/worker.h"
#include "trace/trace.h"

namespace pinwatch::notifier {
namespace {

struct State {
  std::atomic<uint32_t> fork_generation{0};
  std::atomic<bool> stays_open{false};
  Lock<LockRank::kStartUp> lock;
  size_t users = 0;
};
PINWATCH_FORK_WIPED(State, state);

// These are inherited by a child.
constinit Settings settings_at_start;
constinit uint32_t starts = 0;
constinit bool wiped_by_fork = false;
constinit std::optional<bool> allows_hooks;  // what the opens so far have said

void choose_hooks(const Settings& settings) {
  hooks_turned_off.store(!settings.hooks || allows_hooks == false, std::memory_order_relaxed);
}

void drop_descriptors() {
  sources::drop_inherited();
  MappingReader::drop_descriptor();
  trace::drop_status();
}

// Another thread's open() must not start the source again. There is a timeout, because a signal
// handler may have interrupted the lock's holder to exit.
void stop_at_exit() {
  if (mode().module || !state.lock.try_lock_for(sys::kSecond)) return;
  const std::lock_guard guard(state.lock, std::adopt_lock);
  ++state.users;
  if (mode().kernel) observe(kStrict);  // every hit now needs a probe, and every probe fails
  sources::stop();
}

// Before the constructors of the hooks and the cache.
[[gnu::constructor(101)]] void load() {
  wiped_by_fork = registry.arm_wipe() && slow_path.arm_wipe();
  pthread_atfork(nullptr, nullptr, drop_descriptors);
  worker::tidy = [] {
    check_hooks();
    give_up_unwatched_mappings();
  };
  const Settings settings = Settings::from_environment();
  choose_hooks(settings);
  trace::attach(settings.trace_file, settings.stack_depth, settings.sanitize);
}

// The kernel lets an unmapping thread go on before its event is in the trace. There is a timeout,
// because the backlog may be waiting for a thread that is suspended, or for this one.
[[gnu::destructor(101)]] void unload() {
  if (trace::active()) {
    sources::wait_for_delivery();
    sources::probe_module();
    sys::poll_until(100 * sys::kMillisecond, [] { return !slow_path.has_backlog(); });
  }
  trace::flush();
}

// Once in each process.
int prepare(const Settings& settings) {
  if (settings.error != nullptr) {
    trace::log(settings.error);
    return -EINVAL;
  }
  if (&search_order::glibc() == &own_object()) {
    trace::log("a program that links glibc statically cannot use pinwatch");
    return -ENOSYS;
  }
  // A child would go on with its parent's watches, and so with stale registrations.
  if (!wiped_by_fork || !kernel_trials::heeds_wipe_on_fork()) return -ENOSYS;
  choose_hooks(settings);
  // At exit LeakSanitizer suspends every thread, the reader too, and then unmaps memory.
  if (leak_checker::runs() && starts == 0) std::atexit(stop_at_exit);
  drop_descriptors();  // a child of _Fork or clone has run no atfork handler
  MappingReader::keep_descriptor();
  if (MappingReader::must_read_text()) mapping_probes::self_test();
  // Before our threads start, since a process with one thread has the safest way to write code.
  check_hooks();
  if (settings.cuda) gpu::turn_on();
  settings_at_start = settings;
  sources::start(settings_at_start);
  if (settings.module_alone() && !mode().module) {
    trace::log(module::kWantedInVain);
    return -ENODEV;
  }
  trace::start();
  observe(kStarted | fact(kMprotectLosesPages, !kernel_trials::mprotect_keeps_pinned_pages()) |
          fact(kForkLosesPages, !kernel_trials::fork_keeps_pinned_pages()) |
          fact(kStrict, settings.strict));
  // The hooks lower the flag again if they are trusted. That is under their lock, and so cannot
  // cross another patcher's change.
  if (!mode().module) slow_path.raise(SlowPathFlags::kHooksNotTrusted);
  if (hooks_wanted() && hook_functions.check != nullptr) hook_functions.check();
  state.fork_generation.store(++starts);
  return 0;
}

}  // namespace

int open(Hooks hooks) {
  const CallerState caller;
  const std::lock_guard guard(state.lock);
  const bool ends_a_refusal = allows_hooks == false && hooks == Hooks::kAllowed;
  if (!allows_hooks.has_value() || ends_a_refusal) allows_hooks = hooks != Hooks::kRefused;
  if (fork_generation() == 0) {
    if (const int error = prepare(Settings::from_environment())) return error;
  } else {
    if (ends_a_refusal) {
      choose_hooks(settings_at_start);
      check_hooks();
    }
    if (state.users == 0) sources::start(settings_at_start);
  }
  ++state.users;
  return 0;
}

int start() {
  if (state.stays_open.load()) return 0;
  if (const int error = open(Hooks::kAllowed)) return error;
  state.stays_open.store(true);
  return 0;
}

// The source stops last, because the other threads may unmap watched memory as they end.
void close() {
  const CallerState caller;
  give_up_unwatched_mappings();
  const std::lock_guard guard(state.lock);
  if (--state.users != 0) return;
  for (const Role role : {Role::kWorker, Role::kEventFds}) end_thread(role);
  sources::stop();
}

void give_up_unwatched_mappings() { whole_mappings::remove_unwatched_now(); }

// The threads that end by themselves get a second for that.
SingleThread::SingleThread() : ended_(is_alone_with_our_threads()) {
  if (!ended_) return;
  const SavedErrno saved;
  paused_ = pause_threads({Role::kWorker, Role::kEventFds, Role::kTrace});
  const size_t readers = thread_runs(Role::kReader) ? 1 : 0;
  sys::poll_until(sys::kSecond, [&] { return count_our_threads() <= readers; });
  sources::stop();
  sys::poll_until(sys::kSecond, [] { return count_threads() <= 1; });
}

SingleThread::~SingleThread() {
  if (!ended_) return;
  const SavedErrno saved;
  if (state.users != 0) sources::start(settings_at_start);
  resume_threads(paused_);
}

void start_hooks_if_needed_now() {
  const bool has_gpu = Settings::from_environment().cuda;
  if (!has_gpu && !trace::active()) return;
  allows_hooks = true;
  if (has_gpu) gpu::turn_on_at_load();
  check_hooks();
}

int features() {
  check_hooks();
  const Mode now = mode();
  return (now.hooks ? PINWATCH_HAS_HOOKS : 0) | (now.kernel ? PINWATCH_HAS_KERNEL : 0) |
         (now.kernel && now.always_probes ? PINWATCH_ALWAYS_PROBES : 0) |
         (now.module ? PINWATCH_HAS_MODULE : 0) | (gpu::is_on() ? PINWATCH_HAS_GPU : 0) |
         (gpu::is_on() && !gpu::is_bypassed() ? PINWATCH_HAS_GPU_HOOKS : 0);
}

uint32_t fork_generation() { return state.fork_generation.load(); }

}  // namespace pinwatch::notifier
