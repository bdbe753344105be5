#include "hooks/symbols.h"

#include <gnu/libc-version.h>

#include "base/export.h"
#include "base/loader.h"
#include "base/saved_errno.h"
#include "notifier/ladder.h"

namespace pinwatch::hooks {
namespace {

PINWATCH_THREAD_LOCAL bool resolving = false;

// The loader's lookup takes a lock, which no hook should meet once the program has threads.
[[gnu::constructor]] void resolve_all() {
  for (size_t index = 0; index < kSymbols.size(); ++index) resolve(index);
  dlerror();
}

}  // namespace

constinit std::array<Successor, kSymbols.size()> successors;

const void* in_glibc_for_certain() { return gnu_get_libc_version(); }

bool in_glibc(const void* function) {
  return object_at(function) == object_at(in_glibc_for_certain());
}

bool in_pinwatch(const void* function) {
  const link_map* object = object_at(function);
  return object == object_of(&resolve) || object == object_of(&notifier::set_hook_test);
}

void* resolve(size_t index) {
  if (resolving) return nullptr;
  const SavedErrno saved;
  resolving = true;
  const char* name = kSymbols[index].data();
  void* function = dlsym(RTLD_NEXT, name);
  if (function == nullptr) {
    // As a dependency of a dependency we come after libc, and nothing follows us.
    function = dlsym(RTLD_DEFAULT, name);
    if (in_pinwatch(function)) function = nullptr;
  }
  resolving = false;
  set_successor(index, function);
  return function;
}

void set_successor(size_t index, void* function) {
  successors[index].is_glibc.store(in_glibc(function), std::memory_order_relaxed);
  successors[index].function.store(function, std::memory_order_release);
}

}  // namespace pinwatch::hooks
