// The preload's interposers on the dynamic loader, which are the only names of libc's that it has.
//
// A look-up in libibverbs bypasses every interposer, and so does RTLD_NEXT from behind us. The
// preload may put its own in place of what that finds. But a program that asks whether it has
// libibverbs must not find an interposer alone.
//
// RTLD_NEXT and the search path of dlopen depend on the return address, so these functions must end
// in a jump. CMakeLists.txt sees to it that this file is optimised and not instrumented.
#include "adapters/loader_interposers.h"

#include <array>

#include "base/loader/loaded_object.h"
#include "base/loader/loader.h"
#include "base/loader/search_order.h"

namespace pinwatch::preload {
namespace {

using Lookup = void*(void*, const char*) noexcept;
using VersionedLookup = void*(void*, const char*, const char*) noexcept;

constexpr std::array kAdaptedPrefixes{"ibv_",    "fi_",       "ucs_",       "ucp_",
                                      "mlx5dv_", "io_uring_", "mca_rcache_"};

// A sanitizer calls dlsym to set itself up, so this may use no function that one intercepts.
bool starts_with(const char* text, const char* prefix) {
  for (; text != nullptr && *prefix != '\0'; ++text, ++prefix) {
    if (*text != *prefix) return false;
  }
  return text != nullptr;
}

bool is_called(const link_map* object, std::string_view prefix) {
  return object != nullptr && file_name_in(object->l_name).starts_with(prefix);
}

auto* next_dlsym() { return search_order::next<::dlsym>("dlsym"); }
auto* next_dlvsym() { return search_order::next<::dlvsym>("dlvsym"); }
auto* next_dlopen() { return search_order::next<::dlopen>("dlopen"); }

bool is_search(void* handle) { return handle == RTLD_NEXT || handle == RTLD_DEFAULT; }

void* interposer(const char* name) { return LoadedObject(own_object()).definition(name); }

// Whether a search of the global scope would find an adapter's interposer. A plugin's search is not
// one: it goes on in the plugin's own scope, which cannot be seen from here.
bool finds_interposer(void* handle, const char* name, const void* address) {
  bool is_adapted = false;
  for (const char* prefix : kAdaptedPrefixes) is_adapted |= starts_with(name, prefix);
  if (!is_adapted) return false;
  const link_map* caller = object_by_loader(address);
  if (handle == RTLD_NEXT && caller != nullptr) {
    return interposer(name) != nullptr &&
           search_order::definition_after(*caller, name) == interposer(name);
  }
  const bool is_global = handle == &search_order::program() ||
                         (handle == RTLD_DEFAULT && caller != nullptr &&
                          search_order::precedes(*caller, search_order::glibc()));
  void* const first = is_global ? search_order::first_definition(name) : nullptr;
  return first != nullptr &&
         (first == interposer(name) || is_called(object_by_loader(first), "libpinwatch-ucp"));
}

// libpinwatch-ucp.so comes before this library.
void* look_behind_interposer(void* /*handle*/, const char* name) noexcept {
  if (next_dlsym()(RTLD_NEXT, name) == nullptr) return nullptr;
  return interposer(name) != nullptr ? interposer(name) : search_order::first_definition(name);
}

// A search comes here only if libibverbs is loaded, and goes on in that library.
void* library_for(void* handle) {
  return is_search(handle) ? next_dlopen()("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD) : handle;
}

void* look_for_verb(void* handle, const char* name) noexcept {
  void* const found = next_dlsym()(library_for(handle), name);
  return found != nullptr ? loader_extensions.stand_in(name, found) : nullptr;
}

void* look_for_versioned_verb(void* handle, const char* name, const char* version) noexcept {
  void* const found = next_dlvsym()(library_for(handle), name, version);
  return found != nullptr ? loader_extensions.stand_in(name, found) : nullptr;
}

// Whether the look-up is for a verb, and would pass our interposer by.
bool skips_interposer(void* handle, const char* name, const void* address) {
  if (!is_search(handle) && loader_extensions.before_call != nullptr) {
    loader_extensions.before_call(false);
  }
  if (handle == RTLD_DEFAULT || loader_extensions.stand_in == nullptr ||
      !starts_with(name, "ibv_")) {
    return false;
  }
  const link_map* const caller = object_by_loader(address);
  if (is_called(caller, "libpinwatch")) return false;
  if (handle != RTLD_NEXT) return true;
  return caller != nullptr && search_order::precedes(own_object(), *caller) &&
         interposer(name) != nullptr && library_for(handle) != nullptr &&
         look_for_verb(handle, name) == interposer(name);
}

[[gnu::noinline]] Lookup* choose(void* handle, const char* name, const void* caller) {
  if (finds_interposer(handle, name, caller)) return look_behind_interposer;
  return skips_interposer(handle, name, caller) ? look_for_verb : next_dlsym();
}

[[gnu::noinline]] VersionedLookup* choose_versioned(void* handle, const char* name,
                                                    const void* caller) {
  return skips_interposer(handle, name, caller) ? look_for_versioned_verb : next_dlvsym();
}

}  // namespace

extern "C" {

PINWATCH_EXPORT void* dlvsym(void* handle, const char* name, const char* version) noexcept {
  return choose_versioned(handle, name, __builtin_return_address(0))(handle, name, version);
}

PINWATCH_EXPORT void* dlsym(void* handle, const char* name) noexcept {
  return choose(handle, name, __builtin_return_address(0))(handle, name);
}

PINWATCH_EXPORT void* dlopen(const char* file, int flags) noexcept {
  if (loader_extensions.before_call != nullptr) {
    loader_extensions.before_call((flags & RTLD_DEEPBIND) != 0);
  }
  return next_dlopen()(file, flags);
}

// AddressSanitizer refuses to start behind a preloaded library, lest that replace malloc. This one
// does not.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is the sanitizer's
PINWATCH_EXPORT const char* __asan_default_options() { return "verify_asan_link_order=0"; }

}  // extern "C"

}  // namespace pinwatch::preload
