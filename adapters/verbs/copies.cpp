// A device tells which copy has made it. A call such as ibv_get_device_list names none, and after a
// tail call the return address does not tell either. So the objects that link another copy are
// rebound to it before the program can look up their functions.
#include "adapters/verbs/copies.h"

#include <algorithm>
#include <array>

#include "adapters/loader_interposers.h"
#include "base/loader/loaded_object.h"

namespace pinwatch::preload {
namespace {

using search_order::in_global_scope;

struct Library {
  const char* soname;
  const char* mark;  // every copy defines it
};
constexpr std::array<Library, 2> kLibraries{
    {{libibverbs::kLibrary, "ibv_get_device_list"}, {"libmlx5.so.1", "mlx5dv_devx_umem_reg"}}};

constexpr std::array kMakeRegions{"ibv_reg_mr",    "ibv_reg_mr_iova", "ibv_reg_mr_iova2",
                                  "ibv_reg_mr_ex", "ibv_reg_buf_mr",  "ibv_reg_dmabuf_mr"};
constexpr std::array kEndRegions{"ibv_dereg_mr",   "ibv_rereg_mr",    "ibv_unimport_mr",
                                 "ibv_dealloc_pd", "ibv_unimport_pd", "ibv_close_device"};
// We keep pointers to the queues that the program has made, until one of these is called.
constexpr std::array kEndQueues{"ibv_destroy_qp", "ibv_destroy_cq", "ibv_destroy_srq",
                                "ibv_modify_qp"};

constinit std::atomic<uint64_t> loads_seen{0};
constinit std::atomic<bool> saw_other_copy{false};
constinit std::atomic<bool> saw_deep_load{false};

void* interposer(std::string_view name) { return LoadedObject(own_object()).definition(name); }

void* preloaded_behind_us(std::string_view name) {
  return search_order::definition_after(own_object(), name);
}

bool is_wrapped(const char* name) {
  const void* next = preloaded_behind_us(name);
  return next != nullptr && !LoadedObject(*object_of(next)).has_soname(libibverbs::kLibrary);
}

// An object before libc is searched by every caller, and so counts as a wrapper.
bool is_copy_of(const Library& library, const link_map& object) {
  const LoadedObject tables(object);
  return tables.definition(library.mark) != nullptr && !tables.has_soname(library.soname) &&
         !search_order::precedes(object, search_order::glibc());
}

// A copy may be linked into a library that exports much else.
bool is_of_rdma_core(std::string_view name) {
  return std::ranges::any_of(
      std::array{"ibv_", "verbs_", "mlx5dv_", "_ioctl"},
      [&](const char* part) { return name.find(part) != std::string_view::npos; });
}

// Runs `work` while no object is added or unmapped, unless the list stays locked for too long.
void with_stable_list(sys::Nanos patience, auto work) {
  sys::poll_until(patience, [&] {
    const LoaderVisit visit;
    if (visit.allowed()) work();
    return visit.allowed() || !loader_list_can_be_locked();
  });
}

// These two need a stable list.
void for_each_object(auto visit) {
  search_order::find_object([&](const link_map& object) {
    visit(object);
    return false;
  });
}

void for_each_slot_of_users(const LoadedObject& library, auto visit) {
  while_objects([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    if (!object.is_or_needs(library) || !object.ready()) return true;
    Mapping mapping;
    object.for_each_slot([&](const LoadedObject::Slot& slot) {
      void* const current = std::atomic_ref(*pointer_to<void*>(slot.address)).load();
      void* const target = visit(object, slot, current);
      if (target != nullptr && target != current) object.rebind(slot, current, target, mapping);
    });
    return true;
  });
}

// Lazy calls are bound too, and those that we do not interpose. Otherwise a copy that joins the
// global scope later would get some of an object's calls. Returns whether anything was bound.
bool bind_users_of(const link_map& copy) {
  const LoadedObject tables(copy);
  bool bound = false;
  for_each_slot_of_users(
      tables,
      [&](const LoadedObject& object, const LoadedObject::Slot& slot, void* current) -> void* {
        void* const theirs = is_of_rdma_core(slot.name) ? tables.definition(slot.name) : nullptr;
        if (theirs == nullptr || preloaded_behind_us(slot.name) != nullptr) return nullptr;
        void* const first = search_order::first_definition(slot.name);
        if (first != interposer(slot.name)) return nullptr;
        if (!object.is_unbound(slot, current) && (first == nullptr || current != first)) {
          return nullptr;
        }
        bound = true;
        return theirs;
      });
  return bound;
}

// An object that is opened with RTLD_DEEPBIND calls libibverbs directly. The program may give it a
// proxy to end, and its ibv_reg_mr would get one through the library's own call of
// ibv_reg_mr_iova2.
void keep_proxies_from(const link_map& system) {
  const LoadedObject tables(system);
  for_each_slot_of_users(
      tables,
      [&](const LoadedObject& object, const LoadedObject::Slot& slot, void* current) -> void* {
        const bool is_unbound = object.is_unbound(slot, current);
        if (slot.name == "ibv_reg_mr_iova2" && object.has_soname(libibverbs::kLibrary)) {
          const bool leads_here = is_unbound || current == interposer(slot.name);
          return leads_here ? tables.definition(slot.name) : nullptr;
        }
        const bool ends_ours = std::ranges::count(kEndRegions, slot.name) != 0 ||
                               std::ranges::count(kEndQueues, slot.name) != 0;
        const bool may_bypass =
            ends_ours && (is_unbound || current == tables.definition(slot.name));
        return may_bypass ? search_order::first_definition(slot.name) : nullptr;
      });
}

// Returns a copy that has got new users and defines `name`, if there is one.
const link_map* rebind_new_objects(sys::Nanos patience, std::string_view name = {}) {
  const uint64_t loads = count_loads();
  if (loads == loads_seen.load()) return nullptr;
  const SavedErrno saved;
  with_stable_list(patience, [&] {
    for_each_object([](const link_map& object) {
      if (is_other_copy(&object)) saw_other_copy.store(true);
    });
    if (!saw_other_copy.load() && !saw_deep_load.load()) loads_seen.store(loads);
  });
  if (!saw_other_copy.load() && !saw_deep_load.load()) return nullptr;
  // Without us, a definition in the global scope would win over the one that an object links.
  std::array<bool, kLibraries.size()> is_global{};
  std::ranges::transform(kLibraries, is_global.begin(), [](const Library& library) {
    return in_global_scope(library.mark) != nullptr;
  });
  const bool keeps_proxies = saw_deep_load.load() && !regions_are_wrapped();
  const link_map* with_new_users = nullptr;
  const auto rebind_users_of = [&](const link_map& object) {
    const LoadedObject tables(object);
    if (keeps_proxies && tables.has_soname(libibverbs::kLibrary)) keep_proxies_from(object);
    for (size_t index = 0; index < kLibraries.size(); ++index) {
      if (is_global[index] || !is_copy_of(kLibraries[index], object)) continue;
      if (bind_users_of(object) && tables.definition(name) != nullptr) with_new_users = &object;
    }
  };
  with_stable_list(patience, [&] {
    for_each_object(rebind_users_of);
    // An object that another thread's dlopen has not relocated yet is left to the next call.
    bool all_ready = true;
    while_objects([&](const dl_phdr_info& info) { return all_ready = LoadedObject(info).ready(); });
    if (all_ready) loads_seen.store(loads);
  });
  return with_new_users;
}

// For a call that came before the rebinding, or through a pointer that was copied before it.
const link_map* copy_for(const char* name, const void* return_address, sys::Nanos patience) {
  const link_map* const with_new_users = rebind_new_objects(patience, name);
  if (!saw_other_copy.load()) return nullptr;
  const link_map* const caller = object_of(return_address);
  const void* const global = in_global_scope(name);
  const link_map* linked = nullptr;
  const link_map* system = nullptr;
  const link_map* other = nullptr;
  const StableList list;
  for_each_object([&](const link_map& object) {
    const LoadedObject tables(object);
    if (&object == &own_object() || tables.definition(name) == nullptr) return;
    if (caller != nullptr && LoadedObject(*caller).is_or_needs(tables)) linked = &object;
    (is_other_copy(&object) ? other : system) = &object;
  });
  for (const link_map* choice : {object_of(global), linked, with_new_users, system}) {
    if (choice != nullptr) return choice;
  }
  return other;
}

// For programs that look each function up in libibverbs, as NCCL does. An older version of a
// function takes other structs, and is left alone. So is a function with a wrapper behind us, which
// may be the one that asks.
void* stand_in(const char* name, void* found) {
  void* const ours = interposer(name);
  const link_map* const object = ours != nullptr ? object_of(found) : nullptr;
  const bool is_served = object != nullptr &&
                         LoadedObject(*object).has_soname(libibverbs::kLibrary) &&
                         found == LoadedObject(*object).definition(name) && !is_wrapped(name) &&
                         !regions_are_wrapped();
  return is_served ? ours : found;
}

void before_loader_call(bool is_deep_load) {
  if (is_deep_load && !saw_deep_load.exchange(true)) loads_seen.store(0);
  rebind_new_objects(0);
}

[[gnu::constructor]] void load() { loader_extensions = {stand_in, before_loader_call}; }

}  // namespace

bool regions_are_wrapped() {
  return remembered([] {
    return std::ranges::any_of(kMakeRegions, is_wrapped) ||
           std::ranges::any_of(kEndRegions, is_wrapped);
  });
}

bool is_other_copy(const link_map* object) {
  return object != nullptr && std::ranges::any_of(kLibraries, [&](const Library& library) {
           return is_copy_of(library, *object);
         });
}

void* in_other_copy(const char* name, ibv_context* device, const void* caller) {
  // It spares the look-up, which before glibc 2.35 takes a lock.
  static constinit std::atomic<const void*> served_mark{nullptr};
  const void* const mark = libibverbs::mark_of(device);
  if (mark != nullptr && mark == served_mark.load()) return nullptr;
  const SavedErrno saved;
  const link_map* const copy = mark != nullptr
                                   ? object_of(mark)
                                   : copy_for(name, caller, device == nullptr ? sys::kSecond : 0);
  if (is_other_copy(copy)) return LoadedObject(*copy).definition(name);
  if (mark != nullptr) served_mark.store(mark);
  return nullptr;
}

}  // namespace pinwatch::preload
