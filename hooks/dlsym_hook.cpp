// UCX, libfabric and Open MPI see releases by writing a jump over the function that dlsym gives
// them. If that is our hook, glibc's own calls pass them by, and their caches go stale. So they are
// given glibc's function, which our hook calls in turn.
//
// A lookup in one library passes by every interposer. The preload may put its own in place of what
// that finds.
//
// RTLD_NEXT is relative to the return address, so the hook must end in a jump. CMakeLists.txt sees
// to it that this file is optimised and not instrumented.
#include "hooks/dlsym_hook.h"

#include <gnu/lib-names.h>
#include <gnu/libc-version.h>

#include <array>

#include "base/export.h"
#include "base/loader.h"
#include "hooks/loaded_object.h"

namespace pinwatch::hooks {

constinit StandIn* stand_in = nullptr;

namespace {

using Lookup = void*(void*, const char*) noexcept;
using VersionedLookup = void*(void*, const char*, const char*) noexcept;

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

const char* file_name_of(const void* caller) {
  const link_map* object = object_at(caller);
  const char* name = object != nullptr ? object->l_name : "";
  for (const char* rest = name; *rest != '\0'; ++rest) {
    if (*rest == '/') name = rest + 1;
  }
  return name;
}

bool is_patcher(const void* caller) {
  const char* name = file_name_of(caller);
  bool found = false;
  for (const char* patcher : kPatchers) found |= after_prefix(name, patcher) != nullptr;
  return found;
}

// Every thread would store the same in `known`.
template <class Function>
Function* next_lookup(Function*& known, const char* name) {
  Function* function = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (function != nullptr) return function;
  // We hook both ways to ask the loader, so the first is found in glibc's own table.
  constexpr std::string_view kFirst = "dlvsym";
  const LoadedObject glibc(*object_at(gnu_get_libc_version()));
  auto* const ask = reinterpret_cast<VersionedLookup*>(glibc.definition(kFirst));
  for (void* scope : {RTLD_NEXT, RTLD_DEFAULT}) {
    if (function == nullptr) function = reinterpret_cast<Function*>(ask(scope, name, "GLIBC_2.34"));
  }
  __atomic_store_n(&known, function, __ATOMIC_RELAXED);
  return function;
}

Lookup* next_dlsym() {
  static Lookup* known = nullptr;
  return next_lookup(known, "dlsym");
}

VersionedLookup* next_dlvsym() {
  static VersionedLookup* known = nullptr;
  return next_lookup(known, "dlvsym");
}

bool may_have_stand_in(void* handle, const char* name, const void* caller) {
  return stand_in != nullptr && handle != RTLD_NEXT && handle != RTLD_DEFAULT &&
         after_prefix(name, "ibv_") != nullptr &&
         after_prefix(file_name_of(caller), "libpinwatch") == nullptr;
}

void* or_stand_in(const char* name, void* found) {
  return found != nullptr ? stand_in(name, found) : nullptr;
}

void* look_for_stand_in(void* handle, const char* name) noexcept {
  return or_stand_in(name, next_dlsym()(handle, name));
}

void* look_for_versioned_stand_in(void* handle, const char* name, const char* version) noexcept {
  return or_stand_in(name, next_dlvsym()(handle, name, version));
}

void* look_in_glibc(void* /*handle*/, const char* name) noexcept {
  return next_dlsym()(dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD), name);
}

[[gnu::noinline]] Lookup* choose(void* handle, const char* name, const void* caller) {
  if (may_have_stand_in(handle, name, caller)) return look_for_stand_in;
  const bool searches = handle == RTLD_NEXT || handle == RTLD_DEFAULT;
  return searches && is_patched(name) && is_patcher(caller) ? look_in_glibc : next_dlsym();
}

[[gnu::noinline]] VersionedLookup* choose_versioned(void* handle, const char* name,
                                                    const void* caller) {
  return may_have_stand_in(handle, name, caller) ? look_for_versioned_stand_in : next_dlvsym();
}

}  // namespace

extern "C" PINWATCH_EXPORT void* dlvsym(void* handle, const char* name,
                                        const char* version) noexcept {
  return choose_versioned(handle, name, __builtin_return_address(0))(handle, name, version);
}

extern "C" PINWATCH_EXPORT void* dlsym(void* handle, const char* name) noexcept {
  return choose(handle, name, __builtin_return_address(0))(handle, name);
}

}  // namespace pinwatch::hooks
