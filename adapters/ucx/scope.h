// Finds the copy of UCX that a caller would have been bound to without an interposer.
#pragma once

#include "base/loader.h"

namespace pinwatch::preload::ucx {

// Of the library that the address lies in. Null for the program itself.
inline void* handle_of(const void* address) {
  const link_map* object = object_of(address);
  if (object == nullptr || is_main_program(*object)) return nullptr;
  return dlopen(object->l_name, RTLD_LAZY | RTLD_NOLOAD);
}

// The loader tries the global scope first, and then what the caller was loaded with. A caller that
// ends in a jump is not known, and may give null.
inline void* definition_for(const void* caller, const char* name) {
  if (void* global = dlsym(RTLD_NEXT, name)) return global;
  void* const handle = handle_of(caller);
  if (handle == nullptr) return nullptr;
  void* const own = dlsym(handle, name);
  dlclose(handle);
  return own;
}

}  // namespace pinwatch::preload::ucx
