// What we ask of the dynamic loader.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <atomic>

#include "base/export.h"

namespace pinwatch {

// The loaded object that an address lies in, or null. Takes no lock and does not allocate.
inline const link_map* object_at(const void* address) {
  dl_find_object found{};
  return _dl_find_object(const_cast<void*>(address), &found) == 0 ? found.dlfo_link_map : nullptr;
}

template <class Function>
const link_map* object_of(Function* function) {
  return object_at(reinterpret_cast<const void*>(function));
}

inline bool is_main_program(const link_map& object) { return object.l_prev == nullptr; }

// A function of a library that is opened when first wanted and then stays. It is looked up in that
// library itself, so it is never an interposer of the same name.
template <class Function>
class LazyFunction {
 public:
  constexpr LazyFunction(const char* library, const char* name) : library_(library), name_(name) {}

  // Null if the library or the function is missing.
  Function* get() {
    // Pairs with the store below: the library was loaded before its function is called.
    Function* function = function_.load(std::memory_order_acquire);
    if (function != nullptr) return function;
    void* handle = dlopen(library_, RTLD_NOW | RTLD_LOCAL);
    if (handle != nullptr) function = reinterpret_cast<Function*>(dlsym(handle, name_));
    if (function == nullptr) dlerror();  // the program must not find our error there
    function_.store(function, std::memory_order_release);
    return function;
  }

 private:
  const char* library_;
  const char* name_;
  std::atomic<Function*> function_{nullptr};  // get() pairs with itself
};

#define PINWATCH_LAZY(library, name) \
  pinwatch::LazyFunction<decltype(name)>(library, PINWATCH_QUOTE(name))

}  // namespace pinwatch
