// What we ask of the dynamic loader.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <string_view>

#include "base/export.h"
#include "base/range.h"

namespace pinwatch {

struct ObjectExtent {
  const link_map* object = nullptr;
  Range extent;
};

// True before glibc 2.35.
bool object_lookups_take_a_lock();

// The loaded object that an address lies in, if any. It does not allocate. The caller must have an
// ObjectLookups, because it may take the lock of the loader's list.
ObjectExtent object_around(const void* address);
inline const link_map* object_at(const void* address) { return object_around(address).object; }

// The same, for a caller that may wait for another thread's dlopen, as dlsym does. It needs no
// ObjectLookups, and works before a sanitizer has set itself up. Before glibc 2.35 it is slow.
const link_map* object_of(const void* address);
template <class Result, class... Arguments>
const link_map* object_of(Result (*function)(Arguments...)) {
  return object_of(reinterpret_cast<const void*>(function));
}

// An object that stays loaded, or the lack of one.
class RememberedObject {
 public:
  template <class Find>
  const link_map* get(Find find) {
    // Relaxed accesses suffice, because every thread would store the same value.
    uintptr_t known = __atomic_load_n(&known_, __ATOMIC_RELAXED);
    if (known == 0) __atomic_store_n(&known_, known = ~address_of(find()), __ATOMIC_RELAXED);
    return pointer_to<link_map>(~known);
  }

 private:
  uintptr_t known_ = 0;  // inverted, so that zero means "not asked yet"
};

// The library or program that has this copy of the code.
const link_map& own_object();

inline std::string_view file_name_in(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path;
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
