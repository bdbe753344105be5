#include "notifier/ladder.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/uio.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "base/mappings.h"
#include "base/saved_errno.h"
#include "notifier/bypass.h"
#include "notifier/kernel_source.h"
#include "notifier/last_thread.h"
#include "notifier/nvidia_hmm.h"
#include "notifier/process.h"
#include "notifier/settings.h"
#include "notifier/status.h"
#include "notifier/trace.h"
#include "notifier/trace_file.h"

namespace pinwatch::notifier {

constinit ForkWiped<Process> process;

namespace {

// These are inherited by a child.
constinit HookTest* hook_test = nullptr;
constinit std::atomic<bool> hooks_turned_off{false};
constinit uint32_t starts = 0;
constinit bool wiped_by_fork = false;

void drop_descriptors() {
  kernel::drop_descriptor();
  MappingReader::drop_descriptor();
  trace::drop_status();
}

// Before the constructors of the hooks and the cache.
[[gnu::constructor(101)]] void load() {
  wiped_by_fork = process.arm_wipe();
  pthread_atfork(nullptr, nullptr, drop_descriptors);
  pthread_atfork(nullptr, nullptr, last_thread::note_main_thread);
  last_thread::note_main_thread();
  const Settings settings = Settings::from_environment();
  hooks_turned_off.store(!settings.hooks, std::memory_order_relaxed);
  trace::attach(settings.trace_file);
}

// The kernel lets a releasing thread go on before its event is in the trace. The wait has an end,
// because the backlog may be waiting for a thread that is suspended, or for this one.
[[gnu::destructor]] void unload() {
  if (trace::active()) {
    process.gate.wait_for_reader();
    sys::poll_until(100 * sys::kMillisecond, [] { return !process.gate.has_backlog(); });
  }
  trace::file::finish();
}

}  // namespace

void set_hook_test(HookTest* test) { hook_test = test; }

bool hooks_wanted() { return !hooks_turned_off.load(std::memory_order_relaxed); }

uint32_t incarnation() { return process.incarnation.load(); }  // pairs with the end of start()

void complain(const char* text) {
  const auto part = [](const char* piece) {
    return iovec{const_cast<char*>(piece), std::strlen(piece)};
  };
  const std::array parts{part("pinwatch: "), part(text), part("\n")};
  sys::call(SYS_writev, 2, parts.data(), parts.size());
}

int start() {
  if (incarnation() != 0) return 0;
  const SavedErrno saved;
  const Settings settings = Settings::from_environment();
  if (settings.error != nullptr) {
    complain(settings.error);
    return -EINVAL;
  }
  // A child would go on with its parent's watches, and so with stale registrations.
  if (!wiped_by_fork) return -ENOSYS;
  hooks_turned_off.store(!settings.hooks, std::memory_order_relaxed);
  // Outside the lock: it takes the loader's, which another caller may hold.
  const HookEffect hooks = settings.hooks && hook_test != nullptr ? hook_test() : HookEffect{};
  follow_deep_objects(hooks.rebind_deep_objects);
  // At exit LeakSanitizer suspends every thread, the reader too, and then unmaps memory.
  const bool checks_leaks = dlsym(RTLD_DEFAULT, "__lsan_do_leak_check") != nullptr;
  dlerror();

  const std::lock_guard guard(process.starting);
  if (incarnation() != 0) return 0;
  if (checks_leaks && starts == 0) std::atexit(kernel::stop);
  drop_descriptors();  // a child of _Fork or clone has run no atfork handler
  MappingReader::keep_descriptor();
  last_thread::keep_watch();
  trace::file::start();
  trace::offer_status();
  if (settings.kernel && !(settings.kernel_by_default && gpu_shares_page_tables())) kernel::start();
  if (!hooks.symbols && hooks.allocator && kernel::alive() &&
      hooks.start_rebinding(hooks.glibc_free)) {
    process.rebind_new_objects = hooks.rebind_new_objects;
  }
  process.symbols_hooked = hooks.symbols;
  process.has_hooks = hooks.allocator && (hooks.symbols || process.rebind_new_objects != nullptr);
  process.frees_raise_doubt = process.has_hooks && hooks.glibc_free;
  if (settings.strict || !process.has_hooks) process.gate.raise(Gate::kAlwaysProbe);
  process.incarnation.store(++starts);
  return 0;
}

}  // namespace pinwatch::notifier
