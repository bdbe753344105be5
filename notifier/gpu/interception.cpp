#include "notifier/gpu/interception.h"

#include "base/loader/loader.h"
#include "base/loader/loader_lock.h"
#include "base/loader/search_order.h"
#include "notifier/gpu/gpu.h"
#include "notifier/hook_status.h"
#include "notifier/mode.h"

namespace pinwatch::notifier::gpu {
namespace {

// A child inherits these, as it does the code that they stand for.
constinit std::atomic<bool> turned_on{false};
constinit std::atomic<bool> bypassed{false};
// open_driver() pairs with its readers.
constinit std::atomic<const link_map*> opened_driver{nullptr};
constinit std::atomic<uintptr_t> noted_base{0};  // note_driver() pairs with open_driver()
constinit std::atomic<uint64_t> loads_tried{0};  // relaxed

// keep_loaded() also gives another thread's dlopen of the driver some time to end.
[[gnu::noinline]] bool open_driver() {
  const uint64_t loads = count_loads();
  if (loads == loads_tried.load(std::memory_order_relaxed)) return false;
  const SavedErrno saved;
  const link_map* object = nullptr;
  if (const LoaderVisit visit; visit.allowed()) {
    bool is_loaded = false;
    while_objects([&](const dl_phdr_info& info) {
      is_loaded = is_driver(info.dlpi_name);
      if (!is_loaded || !LoadedObject(info).ready()) return !is_loaded;
      if (noted_base.load() != info.dlpi_addr) note_driver(LoadedObject(info));
      object = object_at(info.dlpi_phdr);
      return false;
    });
    if (!is_loaded) loads_tried.store(loads, std::memory_order_relaxed);
  }
  if (object == nullptr) return false;
  keep_loaded(*object);
  opened_driver.store(object);
  return true;
}

}  // namespace

// A driver that comes later is seen by the hook of the loader's mmap.
void turn_on_at_load() {
  if (turned_on.exchange(true)) return;
  check_hooks();
  if (!holds(kCallsReachHooks)) note_bypass();
  const auto intercept = hook_functions.intercept_loaded_gpu_driver;
  if (hooks_wanted() && intercept != nullptr) intercept();
}

// Calls that the loader has bound are rebound. What the program has looked up cannot be.
void turn_on() {
  if (turned_on.load()) return;
  turn_on_at_load();
  if (has_driver() && !search_order::was_loaded_with_program(*opened_driver.load()) &&
      driver::is_in_use()) {
    note_bypass();
  }
}

bool is_on() { return turned_on.load(); }

bool has_driver() { return turned_on.load() && (opened_driver.load() != nullptr || open_driver()); }

bool is_driver(std::string_view path) {
  return turned_on.load() && driver::is_called(file_name_in(path));
}

void note_bypass() { bypassed.store(true); }

bool is_bypassed() { return bypassed.load(); }

void note_driver(const LoadedObject& object) {
  if (opened_driver.load() != nullptr) return;  // this one is in another namespace
  driver::open(object);
  noted_base.store(object.base());
}

}  // namespace pinwatch::notifier::gpu
