// Points the calls of the objects that link a GPU's driver at the hooks.
#include "base/loader.h"
#include "base/loader_lock.h"
#include "base/mappings.h"
#include "hooks/gpu_hooks.h"
#include "hooks/loaded_object.h"
#include "hooks/rebinding.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks::gpu {
namespace {

using Slot = LoadedObject::Slot;
using Effect = notifier::GpuFunction::Effect;

// The loader's lock guards these. It only appends to its list, so until an object is unloaded,
// those that are done come first.
constinit size_t objects_done = 0;
constinit unsigned long long unloads_seen = 0;

bool is_harmless_unseen(const notifier::GpuFunction& function) {
  return function.effect == Effect::kRetainsContext || function.effect == Effect::kExports;
}

bool is_only_definition(std::string_view name, const void* function) {
  bool is_only = true;
  while_objects([&](const dl_phdr_info& info) {
    const void* const other = LoadedObject(info).definition(name);
    return is_only = other == nullptr || other == function;
  });
  return is_only;
}

// Returns false if the object may call the driver unseen.
bool rebind(const LoadedObject& object, const Slot& slot, const LoadedObject& driver,
            bool is_patcher, Mapping& mapping) {
  const notifier::GpuFunction* const function = notifier::gpu::function_named(slot.name.data());
  void* const original = function != nullptr ? driver.definition(slot.name) : nullptr;
  if (original == nullptr) return true;
  void* const current = std::atomic_ref(*pointer_to<void*>(slot.address)).load();
  const bool unbound = object.is_unbound(slot, current);
  if (!unbound && current != original) return true;  // a hook, or another library's symbol
  const bool is_harmless = is_harmless_unseen(*function);
  if (is_patcher || (unbound && !is_only_definition(slot.name, original))) return is_harmless;
  const bool is_rebound = object.contains(slot.address, PF_W) &&
                          exchange(slot.address, current, hook_for(*function, original), mapping);
  return is_harmless || is_rebound;
}

// An object that is not ready is left to the next call.
void rebind_to(const LoadedObject& driver) {
  size_t position = 0;
  while_objects([&](const dl_phdr_info& info) {
    if (std::exchange(unloads_seen, info.dlpi_subs) != info.dlpi_subs) objects_done = 0;
    if (position++ < objects_done) return true;
    const LoadedObject object(info);
    if (!object.ready()) return false;
    ++objects_done;
    if (notifier::gpu::is_driver(info.dlpi_name)) return true;
    const bool is_patcher = file_name_in(info.dlpi_name).starts_with(kPatcher);
    Mapping mapping;
    object.for_each_slot([&](const Slot& slot) {
      if (!rebind(object, slot, driver, is_patcher, mapping)) notifier::gpu::note_bypass();
    });
    return true;
  });
}

void rebind_new_objects() {
  if (!notifier::hooks_wanted() || !loader_list_can_be_locked()) {
    return notifier::gpu::note_bypass();
  }
  const LoaderVisit visit;
  if (!visit.allowed()) return;
  while_objects([&](const dl_phdr_info& info) {
    if (!notifier::gpu::is_driver(info.dlpi_name)) return true;
    rebind_to(LoadedObject(info));
    return false;
  });
}

// Where we are loaded later than the program, the hook of dlsym is not in effect either.
[[gnu::constructor]] void load() {
  notifier::gpu::set_rebind(rebind_new_objects);
  if (notifier::gpu::source_if_wanted() != nullptr) notifier::gpu::rebind();
}

}  // namespace

void note_look_up_by_loader(const char* name) {
  if (is_harmless_unseen(*notifier::gpu::function_named(name))) return;
  const LoaderVisit visit;
  bool may_find_it = !visit.allowed();
  if (visit.allowed()) {
    while_objects([&](const dl_phdr_info& info) {
      may_find_it = notifier::gpu::is_driver(info.dlpi_name) &&
                    LoadedObject(info).definition(name) != nullptr;
      return !may_find_it;
    });
  }
  if (may_find_it) notifier::gpu::note_bypass();
}

}  // namespace pinwatch::hooks::gpu
