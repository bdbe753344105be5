// Finds out which event sources this process has, starts them, and keeps the monitoring mode.
#include "notifier/notifier.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "base/kernel_trials.h"
#include "base/mapping_probes.h"
#include "base/module.h"
#include "base/scoped.h"
#include "notifier/gpu.h"
#include "notifier/gpu_interception.h"
#include "notifier/hook_status.h"
#include "notifier/marks.h"
#include "runtime/process_threads.h"
#include "runtime/settings.h"
#include "trace/trace.h"

namespace pinwatch::notifier {

constinit ForkWiped<Process> process;

namespace {

// These are inherited by a child.
constinit HookTest* hook_test = nullptr;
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
                     fact(kModule, host != nullptr && host->traits.marks));
}

// A bypass has a slow-path flag of its own, so that its end cannot lower one that must stay raised.
// The module needs neither flag. Nor does its loss, after which nothing is cached that would probe.
void observe(uint32_t facts) {
  const uint32_t lasting = (process.facts.fetch_or(facts) | facts) & ~uint32_t{kHooksBypassed};
  if (mode().module) return;
  if ((facts & kHooksBypassed) != 0) slow_path.raise(SlowPathFlags::kHooksBypassed);
  if ((lasting & kStarted) != 0 && decide_mode(lasting).always_probes) {
    slow_path.raise(SlowPathFlags::kAlwaysProbe);
  }
}

void end_of_bypass() {
  process.facts.fetch_and(~uint32_t{kHooksBypassed});
  slow_path.lower(SlowPathFlags::kHooksBypassed);
}

int features() {
  rebind_new_objects();
  gpu::rebind();
  const Mode now = mode();
  return (now.hooks ? PINWATCH_HAS_HOOKS : 0) | (now.kernel ? PINWATCH_HAS_KERNEL : 0) |
         (now.kernel && now.always_probes ? PINWATCH_ALWAYS_PROBES : 0) |
         (now.rebound ? PINWATCH_REBOUND : 0) | (now.module ? PINWATCH_HAS_MODULE : 0) |
         (gpu::source() != nullptr ? PINWATCH_HAS_GPU : 0) |
         (gpu::source() != nullptr && !gpu::is_bypassed() ? PINWATCH_HAS_GPU_HOOKS : 0);
}

void set_hook_test(HookTest* test) { hook_test = test; }

bool hooks_wanted() { return !hooks_turned_off.load(std::memory_order_relaxed); }

uint32_t fork_generation() {
  return process.fork_generation.load();
}  // pairs with the end of start()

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
  // The test comes before our lock, since it takes the loader's, which another caller may hold.
  const HookEffect hooks = settings.hooks && hook_test != nullptr ? hook_test() : HookEffect{};
  follow_deep_objects(hooks.rebind_deep_objects);
  if (settings.cuda) gpu::turn_on();
  if (!hooks.look_ups) gpu::note_bypass();
  // At exit LeakSanitizer suspends every thread, the reader too, and then unmaps memory.
  const bool checks_leaks = dlsym(RTLD_DEFAULT, "__lsan_do_leak_check") != nullptr;
  dlerror();

  const std::lock_guard guard(process.starting);
  if (fork_generation() != 0) return 0;
  if (checks_leaks && starts == 0) std::atexit(stop_at_exit);
  drop_descriptors();  // a child of _Fork or clone has run no atfork handler
  MappingReader::keep_descriptor();
  if (MappingReader::must_read_text()) mapping_probes::self_test();
  process.allocator_code = hooks.allocator_code;
  process.registry.find_heaps();
  exit_with_the_last_program_thread();
  trace::start();
  process.settings = &(settings_at_start = settings);
  sources::start();
  if (settings.module_alone() && !mode().module) {
    sys::print_error(module::kWantedInVain);
    return -ENODEV;
  }
  if (!hooks.symbols && hooks.allocator && mode().kernel &&
      hooks.start_rebinding(hooks.glibc_free)) {
    process.rebind_new_objects = hooks.rebind_new_objects;
    observe(kRebound);
  }
  observe(kStarted | fact(kCallsReachHooks, hooks.symbols) |
          fact(kAllocatorIsKnown, hooks.allocator) | fact(kGlibcAllocator, hooks.glibc_free) |
          fact(kHeapTopsAreKnown, hooks.trims && GlibcHeaps::trims_only_the_top()) |
          fact(kMprotectLosesPages, !kernel_trials::mprotect_keeps_pinned_pages()) |
          fact(kForkLosesPages, !kernel_trials::fork_keeps_pinned_pages()) |
          fact(kStrict, settings.strict));
  process.fork_generation.store(++starts);
  return 0;
}

}  // namespace pinwatch::notifier
