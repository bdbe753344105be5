// The hooks on the dynamic loader.
//
// A language runtime that asks dlsym for glibc's own munmap would bypass the hooks, so it is given
// the hook. So are objects that are opened with RTLD_DEEPBIND, by rebinding. Where neither can be
// done, as after dlmopen, the notifier stops trusting the hooks.
//
// UCX, libfabric and Open MPI are the exception. They see unmaps by writing a jump over the
// function that dlsym gives them. If that is our hook, glibc's own calls bypass them, and their
// caches go stale. So they are given glibc's function, which our hook calls in turn.
//
// A lookup in libibverbs bypasses every interposer, and so does RTLD_NEXT from behind us. The
// preload may put its own in place of what that finds. But a program that asks whether it has
// libibverbs must not find an interposer alone.
//
// A function of a GPU's driver that frees memory is replaced too, as gpu_hooks.h says.
//
// RTLD_NEXT and the search path of dlopen depend on the return address, so the hooks must end in a
// jump. CMakeLists.txt sees to it that this file is optimised and not instrumented.
#include "hooks/extensions.h"

#include <array>

#include "base/loader.h"
#include "hooks/gpu_hooks.h"
#include "hooks/loaded_object.h"
#include "hooks/search_order.h"
#include "hooks/symbols.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks {

namespace {

using Lookup = void*(void*, const char*) noexcept;
using VersionedLookup = void*(void*, const char*, const char*) noexcept;

constexpr auto kPatched = std::to_array<std::string_view>(
    {"mmap", "munmap", "mremap", "madvise", "brk", "sbrk", "shmat", "shmdt"});
// No page is lost unseen if a call of these bypasses its hook.
constexpr auto kHarmless =
    std::to_array<std::string_view>({"ioctl", "unshare", "setns", "capset", "mlock", "munlock",
                                     "dlsym", "dlvsym", "mprotect", "pkey_mprotect"});
constexpr std::array kAdaptedPrefixes{"ibv_", "fi_", "ucs_", "ucp_", "mlx5dv_", "io_uring_"};
constexpr std::array kPatchers{"libucm", "libfabric", "libopen-pal", "mca_patcher", "libmpi"};

// A sanitizer calls dlsym to set itself up, so this may use no function that one intercepts.
const char* after_prefix(const char* text, const char* prefix) {
  if (text == nullptr) return nullptr;
  for (; *prefix != '\0'; ++text, ++prefix) {
    if (*text != *prefix) return nullptr;
  }
  return text;
}

// The entry of `names` that equals `name`, or an empty one.
template <class Names>
std::string_view find_name(const Names& names, const char* name) {
  for (const std::string_view entry : names) {
    const char* rest = after_prefix(name, entry.data());
    if (rest != nullptr && *rest == '\0') return entry;
  }
  return {};
}

const char* file_name_of(const link_map* object) {
  const char* name = object != nullptr ? object->l_name : "";
  for (const char* rest = name; *rest != '\0'; ++rest) {
    if (*rest == '/') name = rest + 1;
  }
  return name;
}

bool is_patcher(const link_map* caller) {
  const char* name = file_name_of(caller);
  bool found = false;
  for (const char* patcher : kPatchers) found |= after_prefix(name, patcher) != nullptr;
  return found;
}

// Relaxed accesses suffice, because every thread would store the same value.
template <class Function, size_t Index>
Function* successor() {
  static void* known = nullptr;
  void* function = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (function == nullptr) {
    constexpr std::string_view kName = kLoaderSymbols[Index];
    function = search_order::definition_after(search_order::this_library(), kName);
    if (function == nullptr) function = search_order::in_glibc(kName);
    __atomic_store_n(&known, function, __ATOMIC_RELAXED);
  }
  return reinterpret_cast<Function*>(function);
}

constexpr auto next_dlsym = successor<Lookup, 0>;
constexpr auto next_dlvsym = successor<VersionedLookup, 1>;
constexpr auto next_dlopen = successor<decltype(dlopen), 2>;
constexpr auto next_dlmopen = successor<decltype(dlmopen), 3>;

std::string_view hooked_name(const char* name) { return find_name(kHookedNames, name); }

// A wrapper that we call must get the function that follows it. One that comes before us may have
// our hook, which does not lead back to it.
bool follows_us_as_a_wrapper(const link_map& caller, std::string_view name) {
  return search_order::precedes(search_order::this_library(), caller) &&
         search_order::precedes(caller, search_order::glibc()) &&
         LoadedObject(caller).definition(name) != nullptr;
}

void* own_hook(std::string_view name) {
  return LoadedObject(search_order::this_library()).definition(name);
}

// Our hook, if a call of it ends in glibc's function with no other wrapper on the way. Otherwise
// null, and the hooks no longer count.
void* hook_for_glibcs(std::string_view name) {
  if (search_order::only_hooks_follow(name)) return own_hook(name);
  if (find_name(kHarmless, name.data()).empty()) notifier::note_bypass();
  return nullptr;
}

void* or_stand_in(const char* name, void* found) {
  if (found == nullptr) return nullptr;
  const std::string_view hooked = hooked_name(name);
  if (hooked.empty()) return stand_in(name, found);
  void* hook = found == search_order::in_glibc(hooked) ? hook_for_glibcs(hooked) : nullptr;
  return hook != nullptr ? hook : found;
}

void* look_for_stand_in(void* handle, const char* name) noexcept {
  return or_stand_in(name, next_dlsym()(handle, name));
}

void* look_for_versioned_stand_in(void* handle, const char* name, const char* version) noexcept {
  return or_stand_in(name, next_dlvsym()(handle, name, version));
}

// A successful lookup clears the loader's last error, so these two make one.
void* look_in_glibc(void* /*handle*/, const char* name) noexcept {
  next_dlsym()(RTLD_DEFAULT, name);
  return search_order::in_glibc(find_name(kPatched, name));
}

void* look_for_hook(void* /*handle*/, const char* name) noexcept {
  next_dlsym()(RTLD_DEFAULT, name);
  return own_hook(hooked_name(name));
}

void* look_for_versioned_hook(void* /*handle*/, const char* name, const char* version) noexcept {
  return next_dlvsym()(RTLD_NEXT, name, version) != nullptr ? look_for_hook(nullptr, name)
                                                            : nullptr;
}

enum class Answer : uint8_t { kLoaders, kStandIn, kHook };

// What a search finds depends on its caller, so it cannot be made from here and then looked at. One
// for a version bypasses the hooks, because they have none.
Answer answer_to_search(void* handle, std::string_view name, const link_map* caller,
                        bool versioned) {
  if (handle == RTLD_DEFAULT) {
    if (search_order::first_definition(name) != own_hook(name)) return Answer::kLoaders;
    if (versioned) return Answer::kHook;
    if (!notifier::has_deep_objects()) return Answer::kLoaders;
  } else if (caller == nullptr || !search_order::precedes(search_order::this_library(), *caller)) {
    const bool skips_us = versioned && caller != nullptr &&
                          search_order::definition_after(*caller, name) == own_hook(name);
    return skips_us ? Answer::kHook : Answer::kLoaders;
  }
  if (!notifier::hooks_wanted()) return Answer::kLoaders;
  if (handle == RTLD_NEXT && is_allocator_symbol(name)) {
    notifier::note_bypass();  // a plugin's next free may be that of an allocator of its own
    return Answer::kLoaders;
  }
  return hook_for_glibcs(name) != nullptr ? Answer::kHook : Answer::kLoaders;
}

Answer answer_to(void* handle, const char* name, const void* address, bool versioned) {
  const bool searches = handle == RTLD_NEXT || handle == RTLD_DEFAULT;
  const bool is_verb = !searches && stand_in != nullptr && after_prefix(name, "ibv_") != nullptr;
  const std::string_view hooked = hooked_name(name);
  // Most look-ups end here, which spares them the search for their caller.
  if (hooked.empty() && !is_verb && (searches || !notifier::has_deep_objects())) {
    return Answer::kLoaders;
  }
  const link_map* caller = object_of(address);
  if (after_prefix(file_name_of(caller), "libpinwatch") != nullptr) return Answer::kLoaders;
  if (!searches) notifier::rebind_deep_objects();  // a dlopen of this thread's has ended
  if (is_verb) return Answer::kStandIn;
  if (hooked.empty() || is_patcher(caller) ||
      !search_order::precedes(search_order::this_library(), search_order::glibc()) ||
      (caller != nullptr && follows_us_as_a_wrapper(*caller, hooked))) {
    return Answer::kLoaders;
  }
  if (searches) return answer_to_search(handle, hooked, caller, versioned);
  return notifier::hooks_wanted() ? Answer::kStandIn : Answer::kLoaders;
}

// Whether a search of the global scope would find an adapter's interposer. A plugin's search is not
// one: it goes on in the plugin's own scope, which cannot be seen from here.
bool finds_interposer(void* handle, const char* name, const void* address) {
  bool is_adapted = false;
  for (const char* prefix : kAdaptedPrefixes) is_adapted |= after_prefix(name, prefix) != nullptr;
  if (!is_adapted) return false;
  const link_map* caller = object_of(address);
  if (handle == RTLD_NEXT && caller != nullptr) {
    return own_hook(name) != nullptr &&
           search_order::definition_after(*caller, name) == own_hook(name);
  }
  const bool is_global = handle == &search_order::program() ||
                         (handle == RTLD_DEFAULT && caller != nullptr &&
                          search_order::precedes(*caller, search_order::glibc()));
  void* const first = is_global ? search_order::first_definition(name) : nullptr;
  return first != nullptr &&
         (first == own_hook(name) ||
          after_prefix(file_name_of(object_of(first)), "libpinwatch-ucp") != nullptr);
}

// libpinwatch-ucp.so comes before this library.
void* look_behind_interposer(void* /*handle*/, const char* name) noexcept {
  if (next_dlsym()(RTLD_NEXT, name) == nullptr) return nullptr;
  return own_hook(name) != nullptr ? own_hook(name) : search_order::first_definition(name);
}

// Null unless it is loaded.
void* libibverbs() { return next_dlopen()("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD); }

// Whether a search that starts behind us is for a verb that the preload stands in for.
bool skips_interposer(void* handle, const char* name, const void* address) {
  if (handle != RTLD_NEXT || stand_in == nullptr || after_prefix(name, "ibv_") == nullptr) {
    return false;
  }
  const link_map* const caller = object_of(address);
  if (caller == nullptr || !search_order::precedes(search_order::this_library(), *caller)) {
    return false;
  }
  void* const library = own_hook(name) != nullptr ? libibverbs() : nullptr;
  return library != nullptr && look_for_stand_in(library, name) == own_hook(name);
}

void* look_for_verb(void* /*handle*/, const char* name) noexcept {
  return look_for_stand_in(libibverbs(), name);
}

void* look_for_versioned_verb(void* /*handle*/, const char* name, const char* version) noexcept {
  return look_for_versioned_stand_in(libibverbs(), name, version);
}

void before_look_up(void* handle) {
  const bool searches = handle == RTLD_NEXT || handle == RTLD_DEFAULT;
  if (!searches && before_loader_call != nullptr) before_loader_call(false);
}

void* look_for_gpu_hook(void* handle, const char* name) noexcept {
  return gpu::stand_in(name, next_dlsym()(handle, name));
}

void* look_for_versioned_gpu_hook(void* handle, const char* name, const char* version) noexcept {
  return gpu::stand_in(name, next_dlvsym()(handle, name, version));
}

// Whether the look-up is for a function of a GPU's driver, and can be made from here. What is in
// the global scope is found from anywhere.
bool may_hook_gpu_function(void* handle, const char* name, const void* address) {
  const bool searches = handle == RTLD_NEXT || handle == RTLD_DEFAULT;
  // Rebinding makes look-ups of its own.
  if (!searches && notifier::gpu::source() != nullptr &&
      object_of(address) != &search_order::notifier_library()) {
    notifier::gpu::rebind();
  }
  if (after_prefix(name, notifier::gpu::kFunctionPrefix) == nullptr ||
      notifier::gpu::function_named(name) == nullptr) {
    return false;
  }
  const link_map* const caller = object_of(address);
  if (caller == &search_order::notifier_library() || caller == &search_order::this_library() ||
      after_prefix(file_name_of(caller), "libpinwatch-preload") != nullptr) {
    return false;
  }
  if (after_prefix(file_name_of(caller), gpu::kPatcher) == nullptr && handle != RTLD_NEXT &&
      (handle != RTLD_DEFAULT || next_dlsym()(RTLD_DEFAULT, name) != nullptr)) {
    return true;
  }
  gpu::note_look_up_by_loader(name);
  return false;
}

[[gnu::noinline]] Lookup* choose(void* handle, const char* name, const void* caller) {
  if (may_hook_gpu_function(handle, name, caller)) return look_for_gpu_hook;
  before_look_up(handle);
  if (skips_interposer(handle, name, caller)) return look_for_verb;
  if (finds_interposer(handle, name, caller)) return look_behind_interposer;
  const bool searches = handle == RTLD_NEXT || handle == RTLD_DEFAULT;
  if (searches && !find_name(kPatched, name).empty() && is_patcher(object_of(caller))) {
    return look_in_glibc;
  }
  const Answer answer = answer_to(handle, name, caller, false);
  if (answer == Answer::kLoaders) return next_dlsym();
  return answer == Answer::kHook ? look_for_hook : look_for_stand_in;
}

[[gnu::noinline]] VersionedLookup* choose_versioned(void* handle, const char* name,
                                                    const void* caller) {
  if (may_hook_gpu_function(handle, name, caller)) return look_for_versioned_gpu_hook;
  before_look_up(handle);
  if (skips_interposer(handle, name, caller)) return look_for_versioned_verb;
  const Answer answer = answer_to(handle, name, caller, true);
  if (answer == Answer::kLoaders) return next_dlvsym();
  return answer == Answer::kHook ? look_for_versioned_hook : look_for_versioned_stand_in;
}

[[gnu::noinline]] void before_load(Lmid_t space, const char* file, int flags) {
  if (before_loader_call != nullptr) before_loader_call((flags & RTLD_DEEPBIND) != 0);
  if (file == nullptr || (flags & RTLD_NOLOAD) != 0) return;
  // Such objects have glibc's own dlsym, at least for a while.
  if (space != LM_ID_BASE || (flags & RTLD_DEEPBIND) != 0) notifier::gpu::note_bypass();
  if ((space == LM_ID_BASE && (flags & RTLD_DEEPBIND) == 0) || !notifier::hooks_wanted()) return;
  // Another namespace has a libc of its own, with its own heap and errno.
  if (space != LM_ID_BASE) return notifier::note_bypass();
  notifier::note_deep_load();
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
  before_load(LM_ID_BASE, file, flags);
  return next_dlopen()(file, flags);
}

PINWATCH_EXPORT void* dlmopen(Lmid_t space, const char* file, int flags) noexcept {
  before_load(space, file, flags);
  return next_dlmopen()(space, file, flags);
}

}  // extern "C"

}  // namespace pinwatch::hooks
