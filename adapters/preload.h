// What the preload's interposers share.
#pragma once

#include <utility>

#include "base/loader/loader.h"
#include "base/loader/search_order.h"
#include "base/scoped.h"
#include "hooks/extensions.h"
#include "notifier/gpu/gpu.h"
#include "notifier/notifier.h"
#include "runtime/pin_budget.h"
#include "runtime/settings.h"
#include "runtime/summary.h"

namespace pinwatch::preload {

// With a bad value the preload changes nothing, and notifier::start() says what is wrong.
inline const Settings& settings() {
  static const auto at_first_use = Settings::from_environment();
  return at_first_use;
}

// Set as the preload is loaded.
inline constinit bool wants_summary = false;

inline constexpr const char* kCannotStart = "pinwatch could not start";

// Why a middleware's cache is left alone, or null. With neither our hooks nor the module, the
// middleware's own hooks may see more than we do.
inline const char* obstacle_to_middleware(bool is_wanted) {
  if (!is_wanted) return "PINWATCH_ADAPTERS or PINWATCH_PROTECT leaves it out";
  const int features = notifier::start() == 0 ? pinwatch_features() : -1;
  if (features < 0) return kCannotStart;
  return (features & (PINWATCH_HAS_HOOKS | PINWATCH_HAS_MODULE)) == 0
             ? "the hooks are off or not trusted, and there is no module"
             : nullptr;
}

// Empty unless PINWATCH_GPU is set.
inline notifier::gpu::Memory gpu_memory_at(Range bytes) {
  return settings().cuda ? notifier::gpu::find(bytes) : notifier::gpu::Memory{};
}

inline bool sanitizes() { return hooks::extensions.before_release != nullptr; }

// The definition after ours, or null. A plug-in's library is not in the global scope, and is found
// by name.
template <auto& Ours>
auto* find_next(const char* library, const char* name, bool (*accept)(void*) = nullptr) {
  static constinit RememberedFunction next;
  return reinterpret_cast<decltype(&Ours)>(next.get([&] {
    void* const global = search_order::in_global_scope(name);
    return global != nullptr && (accept == nullptr || accept(global))
               ? global
               : find_in_library(library, name);
  }));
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

// A full table of the card's and a container's RDMA limit give EAGAIN.
inline bool is_lack_of_room(long error) { return error == ENOMEM || error == EAGAIN; }
inline bool is_missing_for_lack_of_room(const void* made) {
  return made == nullptr && is_lack_of_room(errno);
}

// until_it_fits() for a call that registers these bytes, and returns null for a failure.
template <class Call>
auto* until_it_is_registered(Call call, Range bytes) {
  const bool on_gpu = gpu_memory_at(bytes).kind == PINWATCH_MEMORY_CUDA;
  return until_it_fits(
      call,
      [&](const void* made) {
        return made == nullptr && (is_lack_of_room(errno) || (on_gpu && errno == EFAULT));
      },
      pin_budget::Eviction(on_gpu ? bytes.size() : 0, on_gpu));
}

}  // namespace pinwatch::preload
