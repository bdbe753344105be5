#include "notifier/gpu_interception.h"

#include <dlfcn.h>

#include <climits>

#include "base/loader.h"
#include "base/loader_lock.h"
#include "notifier/gpu.h"
#include "notifier/process.h"
#include "runtime/process_threads.h"
#include "runtime/worker.h"

namespace pinwatch::notifier {
namespace gpu {
namespace {

// A child inherits these, as it does the code that they stand for.
constinit std::atomic<bool> is_on{false};                  // publishes nothing
constinit std::atomic<bool> is_open{false};                // open_driver() pairs with open_source()
constinit std::atomic<bool> bypassed{false};               // pairs with is_intercepted()
constinit std::atomic<bool> all_are_suspect{false};        // note_bypass() pairs with its readers
constinit std::atomic<Rebind*> rebind_objects{nullptr};    // set_rebind() pairs with rebind()
constinit std::atomic<unsigned long long> loads_tried{0};  // relaxed; the loader's own count

struct Loader {
  std::atomic<uintptr_t> thread{0};  // end_load() pairs with note_load(), for both
  std::atomic<int> id{0};
};

struct State {
  std::array<Loader, 64> loaders;
  // The changes of all of these pair with is_intercepted().
  std::atomic<uint64_t> loads_begun{0};
  std::atomic<uint64_t> loads_ended{0};
  std::atomic<uint64_t> rebound_at{0};  // the sum of those two before the last rebinding, plus one
  std::atomic<uint32_t> unnamed_losses{0};
};
PINWATCH_FORK_WIPED(State, state);

// The caller has first recorded why. See check() for the order.
void suspect_all() {
  if (!is_on.load()) return;
  process.registry.post({.range = Range::everything(), .reach = Change::Reach::kSuspectGpu});
  keep_checking();
}

// Only a thread of the program can tell that no other is calling the driver.
void rebind() {
  if (worker::is_this_thread()) return;
  const uint64_t stamp = state.loads_ended.load() + state.loads_begun.load() + 1;
  Rebind* const function = rebind_objects.load();
  if (!is_on.load() || function == nullptr || state.rebound_at.load() == stamp) return;
  const SavedErrno saved;
  if (function()) state.rebound_at.store(stamp);
}

Loader* own_load() {
  if (state.loads_ended.load() == state.loads_begun.load()) return nullptr;
  auto* const found = std::ranges::find_if(
      state.loaders, [](const Loader& loader) { return loader.thread.load() == this_thread(); });
  return found != state.loaders.end() ? found : nullptr;
}

// A new thread can have the pointer of one that has ended, so two may try this at once.
void end_load(Loader& loader, int id) {
  if (id == 0 || !loader.id.compare_exchange_strong(id, 0)) return;
  loader.thread.store(0);
  ++state.loads_ended;
}

// Our handle keeps the driver loaded from then on.
[[gnu::noinline]] bool open_driver() {
  const SavedErrno saved;
  std::array<char, PATH_MAX> path;
  path[0] = '\0';
  if (const LoaderVisit visit; visit.allowed()) {
    unsigned long long loads = 0;
    while_objects([&](const dl_phdr_info& info) {
      loads = info.dlpi_adds;
      if (loads == loads_tried.load(std::memory_order_relaxed)) return false;
      const std::string_view name = info.dlpi_name;
      if (!is_driver(name)) return true;
      *std::copy_n(name.begin(), std::min(name.size(), path.size() - 1), path.begin()) = '\0';
      return false;
    });
    if (path[0] == '\0') loads_tried.store(loads, std::memory_order_relaxed);
  }
  if (path[0] == '\0') return false;
  void* const driver = dlopen(path.data(), RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return dlerror(), false;
  cuda_source.open(driver);
  is_open.store(true);
  return true;
}

}  // namespace

void turn_on() {
  is_on.store(true);
  open_source();
  rebind();
}

GpuSource* source() { return is_on.load() ? &cuda_source : nullptr; }

GpuSource* source_if_wanted() {
  if (!is_on.load() && Settings::from_environment().cuda) is_on.store(true);
  return source();
}

GpuSource* open_source() {
  return is_on.load() && (is_open.load() || open_driver()) ? &cuda_source : nullptr;
}

bool is_driver(std::string_view path) { return cuda_source.is_driver(file_name_in(path)); }

const GpuFunction* function_named(const char* symbol) { return cuda_source.function_named(symbol); }

void note_bypass() {
  if (all_are_suspect.load()) return;
  bypassed.store(true);
  suspect_all();
  all_are_suspect.store(true);
}

void note_load() {
  Loader* const earlier = own_load();
  auto* const place = std::ranges::find_if(state.loaders, [](Loader& loader) {
    uintptr_t free = 0;
    return loader.thread.compare_exchange_strong(free, this_thread());
  });
  if (place == state.loaders.end()) return note_bypass();
  ++state.loads_begun;
  place->id.store(sys::thread_id());
  if (earlier != nullptr && earlier != place) end_load(*earlier, earlier->id.load());
  if (!all_are_suspect.load()) suspect_all();
}

// It rebinds also after a bypass, because each call that is seen frees its registrations sooner.
void note_end_of_load() {
  if (Loader* const loader = own_load()) end_load(*loader, loader->id.load());
  rebind();
}

// Otherwise the first hooked call would open it, maybe while a constructor waits for that call.
void note_look_up() {
  if (own_load() == nullptr) return;
  note_end_of_load();
  open_source();
}

void forget_loads_of_ended_threads() {
  for (Loader& loader : state.loaders) {
    if (const int id = loader.id.load(); id != 0 && !sys::thread_exists(id)) end_load(loader, id);
  }
}

bool is_only_thread() {
  const std::optional<ThreadCounts> counts = ThreadCounts::take_when_steady();
  return counts && counts->program == 1 && sys::thread_id() == sys::process_id();
}

void set_rebind(Rebind* rebind) { rebind_objects.store(rebind); }

bool is_intercepted() {
  const uint64_t ended = state.loads_ended.load();
  const uint64_t begun = state.loads_begun.load();
  return !bypassed.load() && ended == begun && state.rebound_at.load() == ended + begun + 1 &&
         state.unnamed_losses.load() == 0;
}

bool prove_interception() {
  note_end_of_load();
  return is_intercepted();
}

bool is_bypassed() { return bypassed.load(); }

void begin_unnamed_loss() { ++state.unnamed_losses; }
void end_unnamed_loss() { --state.unnamed_losses; }

}  // namespace gpu

void GpuSource::note_unseen_loss() { gpu::suspect_all(); }

}  // namespace pinwatch::notifier
