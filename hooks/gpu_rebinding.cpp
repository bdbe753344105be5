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
constinit bool program_has_begun = true;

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

// Whether code that has run before its slot was rebound can still free memory unseen.
bool may_outlast_rebinding(const LoadedObject& object, const Slot& slot, Effect effect,
                           bool unbound) {
  // Another thread may be inside the function, or the loader about to bind the slot for it.
  if (!notifier::gpu::is_only_thread()) return true;
  if (unbound || (!program_has_begun && object.is_main_program())) return false;
  // It may have copied the address, or looked other functions up through it.
  if (slot.kind != Slot::Kind::kCall || effect == Effect::kLooksUp) return true;
  return program_has_begun && (effect == Effect::kFreesLater || effect == Effect::kReleasesContext);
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
  const bool is_too_late = may_outlast_rebinding(object, slot, function->effect, unbound);
  const bool is_rebound = object.contains(slot.address, PF_W) &&
                          exchange(slot.address, current, hook_for(*function, original), mapping);
  return is_harmless || (is_rebound && !is_too_late);
}

// False if an object is not ready. A bypass is noted under the loader's lock, or another thread
// could find all objects done and the hooks not bypassed.
bool rebind_to(const LoadedObject& driver) {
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
      if (!rebind(object, slot, driver, is_patcher, mapping)) notifier::gpu::note_bypass();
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
  bool complete = false;
  if (const LoaderVisit visit; visit.allowed()) {
    complete = true;
    while_objects([&](const dl_phdr_info& info) {
      if (!notifier::gpu::is_driver(info.dlpi_name)) return true;
      complete = rebind_to(LoadedObject(info));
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
  notifier::gpu::open_source();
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
