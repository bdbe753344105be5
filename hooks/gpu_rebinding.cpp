// Points the calls of the objects that link a GPU's driver at the hooks.
#include <optional>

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

// The loader's lock guards these. It only appends to its list, so until an object is unloaded,
// those that are done come first.
constinit size_t objects_done = 0;
constinit unsigned long long unloads_seen = 0;
constinit bool program_has_begun = true;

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
  if (is_patcher || (unbound && !is_only_definition(slot.name, original))) return false;
  // Code that has run may have copied the address, or looked other functions up through it.
  const bool may_have_kept_a_pointer =
      !unbound && (program_has_begun || !object.is_main_program()) &&
      (slot.kind != Slot::Kind::kCall ||
       function->effect == notifier::GpuFunction::Effect::kLooksUp);
  return object.contains(slot.address, PF_W) &&
         exchange(slot.address, current, hook_for(*function, original), mapping) &&
         !may_have_kept_a_pointer;
}

// False if an object is not ready.
bool rebind_to(const LoadedObject& driver, bool& missed_a_caller) {
  size_t position = 0;
  bool complete = true;
  while_objects([&](const dl_phdr_info& info) {
    if (std::exchange(unloads_seen, info.dlpi_subs) != info.dlpi_subs) objects_done = 0;
    if (position++ < objects_done) return true;
    const LoadedObject object(info);
    if (!object.ready()) return complete = false;
    ++objects_done;
    if (notifier::gpu::is_driver(info.dlpi_name)) return true;
    const bool is_patcher = file_name_in(info.dlpi_name).starts_with(kPatcher);
    Mapping mapping;
    object.for_each_slot([&](const Slot& slot) {
      missed_a_caller |= !rebind(object, slot, driver, is_patcher, mapping);
    });
    return true;
  });
  return complete;
}

// Until the driver is loaded there is nothing to do.
bool rebind_new_objects() {
  if (!notifier::hooks_wanted() || !loader_list_can_be_locked()) {
    return notifier::gpu::note_bypass(), true;
  }
  bool missed_a_caller = false;
  bool complete = false;
  if (const LoaderVisit visit; visit.allowed()) {
    complete = true;
    while_objects([&](const dl_phdr_info& info) {
      if (!notifier::gpu::is_driver(info.dlpi_name)) return true;
      complete = rebind_to(LoadedObject(info), missed_a_caller);
      // Under the lock, or another thread could find all objects done and the hooks not bypassed.
      if (missed_a_caller) notifier::gpu::note_bypass();
      return false;
    });
  }
  return complete;
}

// Where we are loaded later than the program, the hook of dlsym is not in effect either.
[[gnu::constructor]] void load() {
  notifier::gpu::set_rebind(rebind_new_objects);
  if (notifier::gpu::source_if_wanted() == nullptr) return;
  program_has_begun = false;
  notifier::gpu::note_end_of_load();
  program_has_begun = true;
}

}  // namespace
}  // namespace pinwatch::hooks::gpu
