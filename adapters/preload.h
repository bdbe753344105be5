// What the preload's interposers share.
#pragma once

#include <gnu/lib-names.h>

#include <string_view>
#include <utility>

#include "base/loader.h"
#include "base/scoped.h"
#include "hooks/sanitizer.h"
#include "notifier/gpu.h"
#include "runtime/pin_budget.h"
#include "runtime/settings.h"

namespace pinwatch::preload {

// With a bad value the preload changes nothing, and notifier::start() says what is wrong.
inline const Settings& settings() {
  static const auto at_first_use = Settings::from_environment();
  return at_first_use;
}

// Empty unless PINWATCH_GPU is set.
inline notifier::gpu::Memory gpu_memory_at(Range bytes) {
  return settings().cuda ? notifier::gpu::find(bytes) : notifier::gpu::Memory{};
}

inline bool sanitizes() { return hooks::sanitizer != nullptr; }

// Before glibc 2.36, RTLD_NEXT gives the oldest version of a function, which in libibverbs and
// libfabric takes other structs. A look-up in the library itself gives the current one.
inline void* current_version(void* found, const char* name) {
  const link_map* object = object_of(found);
  void* const library =
      object != nullptr ? dlopen(object->l_name, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (library == nullptr) return found;
  void* const current = dlsym(library, name);
  dlclose(library);
  return current != nullptr ? current : found;
}

// The definition after ours, or null. A plug-in's library is not in the global scope, and is found
// by name.
template <auto& Ours>
auto* find_next(const char* library, const char* name) {
  using Function = std::remove_reference_t<decltype(Ours)>;
  static constinit std::atomic<Function*> next{nullptr};  // pairs with its own store
  Function* function = next.load();
  if (function == nullptr) {
    void* const found = dlsym(RTLD_NEXT, name);
    const bool has_versions = found != nullptr && std::string_view(library) != LIBC_SO;
    function = reinterpret_cast<Function*>(has_versions ? current_version(found, name) : found);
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

// While it is set, an outer call deals with a lack of locked memory, or wants none dealt with.
inline PINWATCH_THREAD_LOCAL bool outer_call_evicts = false;

class OuterCallEvicts : Immovable {
 public:
  ~OuterCallEvicts() { outer_call_evicts = outer_; }

  [[nodiscard]] bool is_nested() const { return outer_; }

 private:
  bool outer_ = std::exchange(outer_call_evicts, true);
};

// Makes a call of the program's that pins memory. While it lacks memory and the caches have idle
// regions, they give some up and it is made again. errno is that of the last call alone.
template <class Call, class LacksMemory>
auto until_it_fits(Call call, LacksMemory lacks_memory,
                   pin_budget::Eviction eviction = pin_budget::Eviction(0)) {
  const OuterCallEvicts scope;
  const int previous_error = errno;
  decltype(call()) result{};
  eviction.retry([&] {
    errno = previous_error;
    result = call();
    return lacks_memory(result) && !scope.is_nested() ? -ENOMEM : 0;
  });
  return result;
}

// The same for a call that registers these bytes, and returns null for a failure.
template <class Call>
auto* until_it_is_registered(Call call, Range bytes) {
  const bool on_gpu = gpu_memory_at(bytes).kind == PINWATCH_MEMORY_CUDA;
  return until_it_fits(
      call,
      [&](const void* made) {
        return made == nullptr &&
               (errno == ENOMEM || errno == EAGAIN || (on_gpu && errno == EFAULT));
      },
      on_gpu ? pin_budget::Eviction::for_gpu(bytes.size()) : pin_budget::Eviction(0));
}

// For a system call that is made through libc.
inline bool failed_with_enomem(long result) { return result < 0 && errno == ENOMEM; }

// For the warning at exit that an RDMA device was opened and its verbs calls bypassed the preload.
void note_that_verbs_are_seen();
void note_opened(const char* path);  // after any successful open

}  // namespace pinwatch::preload
