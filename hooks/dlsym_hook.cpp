// UCX, libfabric and Open MPI see releases by writing a jump over the function that dlsym gives
// them. If that is our hook, glibc's own calls pass them by, and their caches go stale. So they are
// given glibc's function, which our hook calls in turn.
//
// RTLD_NEXT is relative to the return address, so the hook must end in a jump. CMakeLists.txt sees
// to it that this file is optimised and not instrumented.
#include <gnu/lib-names.h>

#include <array>

#include "base/export.h"
#include "base/loader.h"

namespace pinwatch::hooks {
namespace {

using Lookup = void*(void*, const char*) noexcept;

constexpr std::array kPatched{"mmap", "munmap", "mremap", "madvise",
                              "brk",  "sbrk",   "shmat",  "shmdt"};
constexpr std::array kPatchers{"libucm", "libfabric", "libopen-pal", "mca_patcher", "libmpi"};

// A sanitizer calls dlsym to set itself up, so this may use no function that one intercepts.
const char* after_prefix(const char* text, const char* prefix) {
  for (; *prefix != '\0'; ++text, ++prefix) {
    if (*text != *prefix) return nullptr;
  }
  return text;
}

bool is_patched(const char* name) {
  bool found = false;
  for (const char* patched : kPatched) {
    const char* rest = after_prefix(name, patched);
    found |= rest != nullptr && *rest == '\0';
  }
  return found;
}

bool is_patcher(const void* caller) {
  const link_map* object = object_at(caller);
  if (object == nullptr) return false;
  const char* name = object->l_name;
  for (const char* rest = name; *rest != '\0'; ++rest) {
    if (*rest == '/') name = rest + 1;
  }
  bool found = false;
  for (const char* patcher : kPatchers) found |= after_prefix(name, patcher) != nullptr;
  return found;
}

Lookup* next_dlsym() {
  static Lookup* known = nullptr;  // every thread would store the same
  Lookup* function = __atomic_load_n(&known, __ATOMIC_RELAXED);
  for (void* scope : {RTLD_NEXT, RTLD_DEFAULT}) {
    if (function == nullptr) {
      function = reinterpret_cast<Lookup*>(dlvsym(scope, "dlsym", "GLIBC_2.34"));
    }
  }
  __atomic_store_n(&known, function, __ATOMIC_RELAXED);
  return function;
}

void* look_in_glibc(void* /*handle*/, const char* name) noexcept {
  return next_dlsym()(dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD), name);
}

[[gnu::noinline]] Lookup* choose(void* handle, const char* name, const void* caller) {
  const bool searches = handle == RTLD_NEXT || handle == RTLD_DEFAULT;
  return searches && is_patched(name) && is_patcher(caller) ? look_in_glibc : next_dlsym();
}

}  // namespace

extern "C" PINWATCH_EXPORT void* dlsym(void* handle, const char* name) noexcept {
  return choose(handle, name, __builtin_return_address(0))(handle, name);
}

}  // namespace pinwatch::hooks
