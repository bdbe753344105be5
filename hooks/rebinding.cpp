#include "hooks/rebinding.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/loader.h"
#include "base/loader_lock.h"
#include "base/mappings.h"
#include "hooks/loaded_object.h"
#include "hooks/search_order.h"
#include "hooks/symbols.h"

namespace pinwatch::hooks {
namespace {

using Slot = LoadedObject::Slot;

struct Target {
  void* original = nullptr;  // what a caller that bypasses the hooks has
  void* hook = nullptr;      // null if the symbol is left alone
  bool has_rival = false;    // a later object defines it too
};

// The loader's lock guards these two. A child inherits them, as it does the rebound words.
constinit std::array<Target, kHookedNames.size()> targets;
constinit unsigned long long loads_seen = 0;

constinit std::atomic<bool> missed_a_caller{false};  // publishes nothing

// The objects up to libc were loaded with the program, and are searched in this order.
bool find_targets(bool with_allocator) {
  std::array<Target, kSymbols.size()> found;
  bool past_libc = false;
  bool late = false;
  bool in_main_namespace = false;
  while_objects([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    in_main_namespace |= object.is_main_program();
    const bool ours = object.contains(address_of(&targets));
    late |= ours && past_libc;
    for (size_t index = 0; index < found.size() && (ours || !past_libc); ++index) {
      void*& function = ours ? found[index].hook : found[index].original;
      if (function == nullptr) function = object.definition(kSymbols[index]);
    }
    past_libc |= object.contains(address_of(in_glibc_for_certain()));
    return !ours;
  });
  if (!late || !in_main_namespace) return false;
  for (size_t index = 0; index < found.size(); ++index) {
    const bool allocators = is_allocator_symbol(kSymbols[index]);
    void* const glibcs = search_order::in_glibc(kSymbols[index]);
    if (found[index].original == nullptr) found[index].original = glibcs;
    if (found[index].original == nullptr || (allocators && !with_allocator) ||
        search_order::may_be_called_by_wrapper(kSymbols[index])) {
      continue;
    }
    if (allocators && found[index].original != glibcs) return false;
    set_successor(index, found[index].original);
    targets[index] = found[index];
  }
  return true;
}

// True for glibc and the objects that are searched before it, which is enough here.
bool was_loaded_with_program(const link_map* object) {
  return object != nullptr && (search_order::is_glibc(object) ||
                               !search_order::precedes(search_order::glibc(), *object));
}

// An object that was opened with RTLD_DEEPBIND finds glibc first. It gets what the program has.
void find_targets_of_deep_objects() {
  for (size_t index = 0; index < kHookedNames.size(); ++index) {
    targets[index] = {search_order::in_glibc(kHookedNames[index]),
                      search_order::first_definition(kHookedNames[index])};
  }
}

// An object that was opened with RTLD_DEEPBIND binds to its own definition or a dependency's, such
// as another allocator's free. So it is not known what a call that is still unbound would reach.
void find_rivals() {
  for (Target& target : targets) target.has_rival = false;
  while_objects([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    for (size_t index = 0; index < kHookedNames.size(); ++index) {
      const void* function = object.definition(kHookedNames[index]);
      if (function == nullptr) continue;
      const link_map* owner = object_at(function);
      targets[index].has_rival |= !is_pinwatch(owner) && !was_loaded_with_program(owner);
    }
    return true;
  });
}

enum class Objects : bool {
  kAll,
  // Those after glibc. The hooks are trusted in full there, so every call must reach one.
  kMaybeDeep,
};

// Such an object may have copied glibc's address, or looked it up, before it could be rebound.
bool may_have_kept_a_pointer(const Slot& slot) {
  return slot.kind != Slot::Kind::kCall || slot.name == "dlsym" || slot.name == "dlvsym";
}

// Returns whether calls through the slot now reach a hook, where they need to.
bool rebind(const LoadedObject& object, const Slot& slot, Objects which, Mapping& mapping) {
  const auto* symbol = std::find(kHookedNames.begin(), kHookedNames.end(), slot.name);
  if (symbol == kHookedNames.end()) return true;
  const Target target = targets[static_cast<size_t>(symbol - kHookedNames.begin())];
  if (target.hook == nullptr) return true;
  void* current = std::atomic_ref(*pointer_to<void*>(slot.address)).load();
  const bool unbound = object.is_unbound(slot, current);
  if (which == Objects::kMaybeDeep && current == target.original && current != target.hook &&
      may_have_kept_a_pointer(slot)) {
    return false;
  }
  if (current == target.original || (unbound && !target.has_rival)) {
    return object.contains(slot.address, PF_W) &&
           exchange(slot.address, current, target.hook, mapping);
  }
  // A stub in the program calls through a slot of the program's.
  const link_map* owner = object_at(current);
  return slot.kind == Slot::Kind::kData || current == nullptr || current == target.hook ||
         is_pinwatch(owner) || (!unbound && owner != nullptr && is_main_program(*owner));
}

// False if an object was not ready for it.
bool rebind_all(Objects which) {
  find_rivals();
  bool only_after_glibc = which == Objects::kMaybeDeep;
  bool complete = true;
  while_objects([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    if (only_after_glibc) {
      only_after_glibc = !object.contains(address_of(in_glibc_for_certain()));
      return true;
    }
    if (!object.ready()) {
      complete = false;
      return true;
    }
    Mapping mapping;
    object.for_each_slot([&](const Slot& slot) {
      if (!rebind(object, slot, which, mapping)) missed_a_caller.store(true);
    });
    return true;
  });
  return complete;
}

}  // namespace

bool exchange(uintptr_t address, void* expected, void* hook, Mapping& mapping) {
  if (!mapping.range.contains(Range::clamped(address, 1)) &&
      MappingReader().find(address, mapping) != 0) {
    return false;
  }
  const auto protect = [&](int protection) {
    return mapping.writable ||
           sys::call(SYS_mprotect, round_down(address, page_size()), page_size(), protection) == 0;
  };
  if (!protect(PROT_READ | PROT_WRITE)) return false;
  std::atomic_ref(*pointer_to<void*>(address)).compare_exchange_strong(expected, hook);
  protect(PROT_READ);
  return true;
}

bool start_rebinding(bool with_allocator) {
  if (!loader_list_can_be_locked()) return false;
  bool late = false;
  const bool visited = sys::poll_until(sys::kSecond, [&] {
    const LoaderVisit visit;
    if (!visit.allowed()) return false;
    while_objects([&](const dl_phdr_info& info) {
      late = find_targets(with_allocator);
      if (late && rebind_all(Objects::kAll)) loads_seen = info.dlpi_adds;
      return false;
    });
    return true;
  });
  return visited && late && !missed_a_caller.load();
}

bool rebind_new_objects() {
  if (const LoaderVisit visit; visit.allowed()) {
    while_objects([](const dl_phdr_info& info) {
      if (info.dlpi_adds != loads_seen && rebind_all(Objects::kAll)) loads_seen = info.dlpi_adds;
      return false;
    });
  }
  return !missed_a_caller.load();
}

notifier::Rebound rebind_deep_objects() {
  if (!loader_list_can_be_locked()) return notifier::Rebound::kNotAll;
  const LoaderVisit visit;
  if (!visit.allowed()) return notifier::Rebound::kTryLater;
  while_objects([](const dl_phdr_info& info) {
    if (info.dlpi_adds == loads_seen) return false;
    find_targets_of_deep_objects();
    // An object that is not ready belongs to another thread's dlopen, and that thread will rebind
    // it.
    if (rebind_all(Objects::kMaybeDeep)) loads_seen = info.dlpi_adds;
    return false;
  });
  return missed_a_caller.load() ? notifier::Rebound::kNotAll : notifier::Rebound::kAll;
}

}  // namespace pinwatch::hooks
