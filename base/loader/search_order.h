// Finds functions as the loader does, by reading the objects' own tables. dlsym would not do: it
// waits for the loader's lock, it clears the error that dlerror has yet to report, and another
// library may wrap it.
#pragma once

#include <link.h>

#include <string_view>
#include "base/remembered.h"

namespace pinwatch::search_order {

// This group looks only at objects that were loaded with the program, and so needs no lock. It
// calls nothing that a sanitizer intercepts, and does not allocate.

const link_map& glibc();
const link_map& program();

// The first object in the order of loading that `accept` is true of, or null. To go beyond those
// that were loaded with the program, the caller needs a StableList.
template <class Accept>
const link_map* find_object(Accept accept) {
  const link_map* object = &program();
  while (object != nullptr && !accept(*object)) object = object->l_next;
  return object;
}

// Whether the first is searched before the second. All that follow glibc count as equal.
bool precedes(const link_map& first, const link_map& second);

// The answer may be a wrong no for a dependency of a dependency.
bool was_loaded_with_program(const link_map& object);

// These give null if no object up to libc has the function.
void* first_definition(std::string_view name);
void* definition_after(const link_map& object, std::string_view name);

// The definition after this library's own, which must exist in an object that was loaded with the
// program. Before glibc 2.34, dlsym and dlopen are in libdl, which may come after libc.
void* successor(std::string_view name);

// The same for an interposer, which looks only once. The name's length is known as it is compiled.
template <auto& Ours, size_t kSize>
auto* next(const char (&name)[kSize]) {  // NOLINT(modernize-avoid-c-arrays)
  const std::string_view known(name, kSize - 1);
  return reinterpret_cast<decltype(&Ours)>(remembered([known] { return successor(known); }));
}

// This group looks at all objects, and may wait briefly for the lock of their list.

// Like dlsym(RTLD_NEXT, name).
void* in_global_scope(std::string_view name);
// Like dlsym on the object's handle.
void* in_scope_of(const link_map& object, std::string_view name);
// What the code at `caller` would have been bound to without this library's interposer. If the
// caller is not known, as after a tail call, it is any later object's definition.
void* definition_for(const void* caller, std::string_view name);

}  // namespace pinwatch::search_order
