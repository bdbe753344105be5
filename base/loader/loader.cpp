// A sanitizer calls dlsym to set itself up, and our hook of that comes here. So CMakeLists.txt sees
// to it that this file is not instrumented.
#include "base/loader/loader.h"

#include <array>
#include <cstring>

#include "base/loader/loaded_object.h"
#include "base/loader/search_order.h"
#include "base/threads.h"

namespace pinwatch {

// struct dl_find_object, which came with glibc 2.35.
struct FoundObject {
  uint64_t flags;
  Range extent;
  const link_map* object;
  std::array<uint64_t, 8> unused;
};
[[gnu::weak, gnu::visibility("default")]] int find_object(
    const void* address, FoundObject* found) asm("_dl_find_object");

namespace {

constinit std::atomic<uint32_t> finished_openings{0};

void open_again(void* path) {
  dlopen(static_cast<char*>(path), RTLD_LAZY | RTLD_NOLOAD);
  std::free(path);
  ++finished_openings;
}

// The name that dl_iterate_phdr gives is the object's own string. While it runs, the list is
// stable.
const link_map* in_list(const dl_phdr_info& info) {
  return search_order::find_object([&](const link_map& object) {
    return object.l_addr == info.dlpi_addr && object.l_name == info.dlpi_name;
  });
}

// Our object is found at load, because object_by_loader() may wait for another thread's dlopen.
[[gnu::constructor(101)]] void load() { own_object(); }

}  // namespace

bool object_lookups_take_a_lock() { return find_object == nullptr; }

const link_map* object_at(const void* address) {
  if (find_object != nullptr) {
    FoundObject found;
    return find_object(address, &found) == 0 ? found.object : nullptr;
  }
  const link_map* found = nullptr;
  while_objects([&](const dl_phdr_info& info) {
    const bool has_it =
        address_of(address) >= info.dlpi_addr && LoadedObject(info).contains(address_of(address));
    if (has_it) found = in_list(info);
    return !has_it;
  });
  return found;
}

// Without the lock the segments cannot be had, but an object's code lies below its dynamic section.
const link_map* object_of(const void* address) {
  if (find_object != nullptr) return object_at(address);
  const StableList list;
  if (list.is_locked()) return object_at(address);
  return search_order::find_object([&](const link_map& object) {
    return address_of(address) >= object.l_addr && address <= object.l_ld;
  });
}

const link_map* object_by_loader(const void* address) {
  if (find_object != nullptr) return object_at(address);
  Dl_info unused;
  void* object = nullptr;
  return dladdr1(address, &unused, &object, RTLD_DL_LINKMAP) != 0 ? static_cast<link_map*>(object)
                                                                  : nullptr;
}

const link_map& own_object() {
  return *remembered([] { return object_by_loader(&finished_openings); });
}

void keep_loaded(const link_map& object) {
  static constinit std::array<std::atomic<const link_map*>, 64> kept{};
  static constinit std::atomic<size_t> next{0};
  const bool is_kept = std::count(kept.begin(), kept.end(), &object) != 0;
  if (is_kept || search_order::was_loaded_with_program(object)) return;
  const SavedErrno saved;
  const uint32_t before = finished_openings.load();
  char* const path = strdup(object.l_name);
  if (!start_background_thread("pinwatch-open", open_again, path)) return std::free(path);
  kept.at(next++ % kept.size()).store(&object);
  sys::poll_until(50 * sys::kMillisecond, [&] { return finished_openings.load() != before; });
}

void* find_in_library(const char* library, const char* name) {
  const SavedErrno saved;
  const auto is_it = [&](const link_map& object) {
    return LoadedObject(object).has_soname(library);
  };
  if (const StableList list; const link_map* const object = search_order::find_object(is_it)) {
    return search_order::in_scope_of(*object, name);
  }
  void* const handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* const function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) dlerror();  // the program must not find our error there
  return function;
}

}  // namespace pinwatch
