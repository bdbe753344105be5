// A sanitizer calls dlsym to set itself up, and our hook of that comes here. So CMakeLists.txt sees
// to it that this file is not instrumented.
#include "base/loader.h"

#include <array>
#include <span>

#include "base/loader_lock.h"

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

// Empty unless a segment has the address. Other mappings can lie between those of the loader
// itself.
Range extent_around(const dl_phdr_info& info, const void* address) {
  Range extent;
  bool has_it = false;
  for (const Elf64_Phdr& segment : std::span(info.dlpi_phdr, info.dlpi_phnum)) {
    if (segment.p_type != PT_LOAD) continue;
    const Range pages = Range::clamped(info.dlpi_addr + segment.p_vaddr, segment.p_memsz).pages();
    has_it |= address_of(address) - pages.start < pages.size();
    extent = extent.hull(pages);
  }
  return has_it ? extent : Range{};
}

// The name that dl_iterate_phdr gives is the object's own string. While it runs, the list is
// stable.
const link_map* in_list(const dl_phdr_info& info, const link_map* object) {
  while (object->l_prev != nullptr) object = object->l_prev;
  while (object != nullptr &&
         (object->l_addr != info.dlpi_addr || object->l_name != info.dlpi_name)) {
    object = object->l_next;
  }
  return object;
}

// It finds own_object() at load, because object_of() may wait for another thread's dlopen.
[[gnu::constructor(101)]] void load() { own_object(); }

}  // namespace

bool object_lookups_take_a_lock() { return find_object == nullptr; }

ObjectExtent object_around(const void* address) {
  if (find_object != nullptr) {
    FoundObject found;
    if (find_object(address, &found) != 0) return {};
    return {found.object, found.extent};
  }
  const link_map& own = own_object();
  ObjectExtent found;
  while_objects([&](const dl_phdr_info& info) {
    if (address_of(address) < info.dlpi_addr) return true;
    const Range extent = extent_around(info, address);
    if (extent.empty()) return true;
    found = {in_list(info, &own), extent};
    return false;
  });
  return found;
}

const link_map* object_of(const void* address) {
  if (find_object != nullptr) return object_at(address);
  Dl_info unused;
  void* object = nullptr;
  return dladdr1(address, &unused, &object, RTLD_DL_LINKMAP) != 0 ? static_cast<link_map*>(object)
                                                                  : nullptr;
}

const link_map& own_object() {
  static constinit RememberedObject own;
  return *own.get([] { return object_of(&own); });
}

}  // namespace pinwatch
