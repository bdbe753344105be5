#pragma once

#include <atomic>
#include <cerrno>
#include <type_traits>

#include "base/loader.h"

namespace pinwatch::preload {

// The definition after ours, or null. A plug-in's library is not in the global scope, and is found
// by name.
template <auto& Ours>
auto* find_next(const char* library, const char* name) {
  using Function = std::remove_reference_t<decltype(Ours)>;
  static constinit std::atomic<Function*> next{nullptr};  // pairs with its own store
  Function* function = next.load();
  if (function == nullptr) {
    function = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
    if (function == nullptr) function = LazyFunction<Function>(library, name).get();
    next.store(function);
  }
  return function;
}

template <auto& Ours, class... Arguments>
auto call_next(const char* library, const char* name, Arguments... arguments) {
  auto* function = find_next<Ours>(library, name);
  using Result = decltype(function(arguments...));
  return function != nullptr ? function(arguments...) : static_cast<Result>(-ENOSYS);
}

}  // namespace pinwatch::preload
