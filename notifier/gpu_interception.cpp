#include "notifier/gpu_interception.h"

#include <dlfcn.h>

#include <climits>

#include "base/loader.h"
#include "base/loader_lock.h"
#include "notifier/gpu.h"
#include "runtime/settings.h"

namespace pinwatch::notifier::gpu {
namespace {

// A child inherits these, as it does the code that they stand for.
constinit std::atomic<bool> is_on{false};     // publishes nothing
constinit std::atomic<bool> is_open{false};   // open_driver() pairs with open_source()
constinit std::atomic<bool> bypassed{false};  // publishes nothing
constinit std::atomic<void (*)()> rebind_objects{nullptr};  // set_rebind() pairs with rebind()
constinit std::atomic<unsigned long long> loads_tried{0};   // relaxed; the loader's own count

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

void note_bypass() { bypassed.store(true); }

bool is_bypassed() { return bypassed.load(); }

// The driver is opened here too. Otherwise the first hooked call would open it, maybe while a
// constructor waits for that call.
void rebind() {
  auto* const function = rebind_objects.load();
  if (open_source() == nullptr || function == nullptr) return;
  const SavedErrno saved;
  function();
}

void set_rebind(void (*function)()) { rebind_objects.store(function); }

}  // namespace pinwatch::notifier::gpu
