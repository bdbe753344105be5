// Finds out which event sources this process has, starts them, and keeps the monitoring mode.
#include "notifier/notifier.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "base/linux/kernel_trials.h"
#include "base/linux/mapping_probes.h"
#include "base/linux/module.h"
#include "base/scoped.h"
#include "notifier/gpu/gpu.h"
#include "notifier/gpu/interception.h"
#include "notifier/hook_status.h"
#include "notifier/marks.h"
#include "notifier/upkeep.h"
#include "runtime/process_threads.h"
#include "runtime/settings.h"
#include "trace/trace.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is LeakSanitizer's
extern "C" [[gnu::weak, gnu::visibility("default")]] void __lsan_do_leak_check();

namespace pinwatch::notifier {

constinit ForkWiped<Process> process;

namespace {

// These are inherited by a child.
constinit std::atomic<bool> hooks_turned_off{false};  // relaxed
constinit Settings settings_at_start;
constinit uint32_t starts = 0;
constinit bool wiped_by_fork = false;

uint32_t fact(Fact name, bool holds) { return holds ? uint32_t{name} : 0; }

void drop_descriptors() {
  sources::drop_inherited();
  MappingReader::drop_descriptor();
  trace::drop_status();
}

void stop_at_exit() {
  if (mode().kernel) observe(kStrict);  // every hit now needs a probe, and every probe fails
  sources::stop();
}

// Before the constructors of the hooks and the cache.
[[gnu::constructor(101)]] void load() {
  wiped_by_fork = process.arm_wipe() && slow_path.arm_wipe();
  pthread_atfork(nullptr, nullptr, drop_descriptors);
  pthread_atfork(nullptr, nullptr, note_main_thread);
  note_main_thread();
  const Settings settings = Settings::from_environment();
  hooks_turned_off.store(!settings.hooks, std::memory_order_relaxed);
  trace::attach({settings.trace_file, settings.stack_depth, settings.sanitize});
}

// The kernel lets an unmapping thread go on before its event is in the trace. There is a timeout,
// because the backlog may be waiting for a thread that is suspended, or for this one.
[[gnu::destructor]] void unload() {
  if (trace::active()) {
    sources::wait_for_delivery();
    if (Source* const source = marks::running()) sources::probe(*source);
    sys::poll_until(100 * sys::kMillisecond, [] { return !slow_path.has_backlog(); });
  }
  trace::flush();
}

}  // namespace

Mode mode() {
  const Source* const host = sources::running();
  return decide_mode(process.facts.load() | fact(kKernelSource, host != nullptr) |
                     fact(kModule, host != nullptr && host->is_marking));
}

// Hooks that are not trusted have a slow-path flag of their own, so that trusting them cannot lower
// one that must stay raised. The module needs neither flag. Nor does its loss, after which nothing
// is cached that would probe.
void observe(uint32_t facts) {
  const uint32_t all = process.facts.fetch_or(facts) | facts;
  if (!mode().module && (all & kStarted) != 0 &&
      decide_mode(all | kCallsReachHooks).always_probes) {
    slow_path.raise(SlowPathFlags::kAlwaysProbe);
  }
}

void trust_hooks(bool allocator_makes_raw_calls) {
  observe(kCallsReachHooks | fact(kRawAllocator, allocator_makes_raw_calls));
  slow_path.lower(SlowPathFlags::kHooksNotTrusted);
}

// The mode comes first. A miss inserts its watch and then reads the mode, so one sees the other.
void suspend_hooks() {
  if ((process.facts.fetch_and(~uint32_t{kCallsReachHooks}) & kCallsReachHooks) == 0) return;
  if (!mode().module) slow_path.raise(SlowPathFlags::kHooksNotTrusted);
  process.registry.post(Change::hooks_are_not_enough());
}

void check_hooks() {
  const bool is_trusted = (process.facts.load() & kCallsReachHooks) != 0;
  if (!is_trusted && hooks_wanted() && hook_functions.check != nullptr) hook_functions.check();
}

void check_hooks_soon() {
  hook_callbacks::call(&HookCallbacks::before_call);  // for the watches that suspend_hooks() ended
  upkeep::schedule();
}

void start_hooks_if_needed_now() {
  if (Settings::from_environment().cuda) gpu::turn_on_at_load();
  if (trace::active()) check_hooks();
}

int features() {
  check_hooks();
  const Mode now = mode();
  return (now.hooks ? PINWATCH_HAS_HOOKS : 0) | (now.kernel ? PINWATCH_HAS_KERNEL : 0) |
         (now.kernel && now.always_probes ? PINWATCH_ALWAYS_PROBES : 0) |
         (now.module ? PINWATCH_HAS_MODULE : 0) |
         (gpu::source() != nullptr ? PINWATCH_HAS_GPU : 0) |
         (gpu::source() != nullptr && !gpu::is_bypassed() ? PINWATCH_HAS_GPU_HOOKS : 0);
}

bool hooks_wanted() { return !hooks_turned_off.load(std::memory_order_relaxed); }

uint32_t fork_generation() { return process.fork_generation.load(); }

int start() {
  if (fork_generation() != 0) return 0;
  const SavedErrno saved;
  const Settings settings = Settings::from_environment();
  if (settings.error != nullptr) {
    sys::print_error(settings.error);
    return -EINVAL;
  }
  // A child would go on with its parent's watches, and so with stale registrations.
  if (!wiped_by_fork || !kernel_trials::heeds_wipe_on_fork()) return -ENOSYS;
  hooks_turned_off.store(!settings.hooks, std::memory_order_relaxed);

  const std::lock_guard guard(process.starting);
  if (fork_generation() != 0) return 0;
  // At exit LeakSanitizer suspends every thread, the reader too, and then unmaps memory.
  if (&__lsan_do_leak_check != nullptr && starts == 0) std::atexit(stop_at_exit);
  drop_descriptors();  // a child of _Fork or clone has run no atfork handler
  MappingReader::keep_descriptor();
  if (MappingReader::must_read_text()) mapping_probes::self_test();
  // Before our threads start, since a process with one thread has the safest way to write code.
  check_hooks();
  if (settings.cuda) gpu::turn_on();
  exit_with_the_last_program_thread();
  trace::start();
  process.settings = &(settings_at_start = settings);
  sources::start();
  if (settings.module_alone() && !mode().module) {
    sys::print_error(module::kWantedInVain);
    return -ENODEV;
  }
  observe(kStarted | fact(kMprotectLosesPages, !kernel_trials::mprotect_keeps_pinned_pages()) |
          fact(kForkLosesPages, !kernel_trials::fork_keeps_pinned_pages()) |
          fact(kStrict, settings.strict));
  // The hooks lower the flag again if they are trusted. That is under their lock, and so cannot
  // cross another patcher's change.
  if (!mode().module) slow_path.raise(SlowPathFlags::kHooksNotTrusted);
  if (settings.hooks && hook_functions.check != nullptr) hook_functions.check();
  process.fork_generation.store(++starts);
  return 0;
}

}  // namespace pinwatch::notifier
