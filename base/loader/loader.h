// What we ask of the dynamic loader. On the path of a call that is not itself the loader's, we must
// not wait for its lock: the holder may be a constructor or a destructor that waits for the caller.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <string_view>

#include "base/export.h"
#include "base/loader/loader_lock.h"
#include "base/range.h"

namespace pinwatch {

// True before glibc 2.35.
bool object_lookups_take_a_lock();

// The loaded object that an address lies in, if any. It does not allocate. The caller must have an
// ObjectLookups, because it may take the lock of the loader's list.
const link_map* object_at(const void* address);

// The same for a caller that has none. Before glibc 2.35 it is slow.
const link_map* object_of(const void* address);
template <class Result, class... Arguments>
const link_map* object_of(Result (*function)(Arguments...)) {
  return object_of(reinterpret_cast<const void*>(function));
}

// The same for a caller that may wait for another thread's dlopen. It works before a sanitizer has
// set itself up.
const link_map* object_by_loader(const void* address);

// The library or program that has this copy of the code.
const link_map& own_object();

inline std::string_view file_name_in(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path;
}

// For a library that our threads or hooks will call after the program may have closed it. A thread
// of ours opens it once more. The caller waits for that only briefly.
void keep_loaded(const link_map& object);

// The result of a look-up, which is made again after each load and unload. The program may have
// closed the library, and opened it again at another address.
class RememberedFunction {
 public:
  template <class Find>
  void* get(Find find) {
    const uint64_t loads = count_loads();
    if (loads_.load() == loads) [[likely]] {
      void* const known = function_.load();
      if (loads_.load() == loads) return known;
    }
    // One thread at a time writes, or an outdated result could get another thread's count.
    void* const found = find();
    if (loads_.exchange(kBeingWritten) == kBeingWritten) return found;
    function_.store(found);
    loads_.store(loads);
    return found;
  }

 private:
  static constexpr uint64_t kBeingWritten = 1;
  std::atomic<void*> function_{nullptr};
  std::atomic<uint64_t> loads_{0};  // get() pairs with itself, for `function_`
};

// Looks in the library of that soname itself, so it never gives an interposer. It opens the
// library only if the program has not. Null if the library or the function is missing.
void* find_in_library(const char* library, const char* name);

template <class Function>
class LazyFunction {
 public:
  constexpr LazyFunction(const char* library, const char* name) : library_(library), name_(name) {}

  Function* get() {
    return reinterpret_cast<Function*>(
        function_.get([this] { return find_in_library(library_, name_); }));
  }

 private:
  const char* library_;
  const char* name_;
  RememberedFunction function_;
};

#define PINWATCH_LAZY(library, name) \
  pinwatch::LazyFunction<decltype(name)>(library, PINWATCH_QUOTE(name))

}  // namespace pinwatch
