// The loader binds every call of a verb to the preload, whichever libibverbs it was meant for. We
// serve only libibverbs.so.1. Another copy, as a Python wheel bundles, has other private structs
// and gets its calls unchanged. So does a library behind us that wraps the verbs of regions.
#pragma once

#include "adapters/preload.h"
#include "base/libibverbs.h"

namespace pinwatch::preload {

// Whether a library that is searched after us, and is not libibverbs.so.1, defines a verb that
// makes or ends regions. Such a library could give a proxy to libibverbs, so none is made then.
bool regions_are_wrapped();

bool is_other_copy(const link_map* object);

// The function in another copy, or null if the call is for the system's. `device` may be null.
void* in_other_copy(const char* name, ibv_context* device, const void* caller);

inline ibv_context* device_of(ibv_context* device) { return device; }
ibv_context* device_of(const auto* object) { return object != nullptr ? object->context : nullptr; }

// What follows us for the objects of the system's copy, or null.
template <auto& Ours>
auto* next_verb(const char* name) {
  const bool is_of_mlx5 = std::string_view(name).starts_with("mlx5dv_");
  return find_next<Ours>(is_of_mlx5 ? "libmlx5.so.1" : libibverbs::kLibrary, name,
                         [](void* found) { return !is_other_copy(object_of(found)); });
}

// The result of a verb that the library lacks.
inline std::nullptr_t unsupported() {
  errno = EOPNOTSUPP;
  return nullptr;
}

// The function that is to get this call unchanged, or null if the call is ours to serve.
template <auto& Ours>
auto* unserved(const char* name, ibv_context* device, const void* caller) {
  auto* function = reinterpret_cast<decltype(&Ours)>(in_other_copy(name, device, caller));
  if (function == nullptr && regions_are_wrapped()) function = next_verb<Ours>(name);
  return function;
}

// For the body of the interposer `name`. `object` is an argument that leads to the device.
#define PINWATCH_UNSERVED(name, object) \
  unserved<name>(#name, device_of(object), __builtin_return_address(0))
#define PINWATCH_NEXT_VERB(name) next_verb<name>(#name)

}  // namespace pinwatch::preload
