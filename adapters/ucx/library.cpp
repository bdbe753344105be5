#include "adapters/ucx/library.h"

#include <pinwatch/pinwatch.h>
#include <sys/mman.h>

#include <array>

#include "adapters/preload.h"
#include "adapters/ucx/scope.h"
#include "hooks/search_order.h"
#include "notifier/notifier.h"

namespace pinwatch::preload {
namespace {

constexpr const char* kCreateCache = "ucs_rcache_create";

constinit std::array<UcxLibrary, 16> libraries;

// The usual name is the last resort.
void* find_create_cache(const void* caller) {
  void* const function = ucx::definition_for(caller, kCreateCache);
  return function != nullptr ? function : LazyFunction<void>("libucs.so.0", kCreateCache).get();
}

template <class Function>
void look_up(void* scope, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(scope, name));
}

}  // namespace

UcxLibrary* UcxLibrary::used_by(const void* caller) {
  const SavedErrno saved;
  void* const function = find_create_cache(caller);
  // The handle stays open, so that the library is there for as long as we send it events.
  void* const scope = function != nullptr ? ucx::handle_of(function) : nullptr;
  if (scope == nullptr) return nullptr;
  for (UcxLibrary& library : libraries) {
    void* known = nullptr;
    if (library.identity_.compare_exchange_strong(known, function)) {
      library.find_functions(scope);
    } else if (known != function) {
      continue;
    }
    sys::poll_until(sys::kNever, [&] { return library.found_.load(); });
    return &library;
  }
  return nullptr;
}

void UcxLibrary::find_functions(void* scope) {
  look_up(scope, kCreateCache, create_cache);
  look_up(scope, "ucs_rcache_get", get_region);
  look_up(scope, "ucm_vm_munmap", report_unmap_);
  look_up(scope, "ucm_set_external_event", declare_external_);
  look_up(scope, "ucm_set_event_handler", set_handler_);
  look_up(scope, "ucm_unset_event_handler", unset_handler_);
  // From 1.14 its other libraries search the cache themselves, for which it exports this.
  looks_up_inline_ = dlsym(scope, "ucs_mem_region_destroy_internal") != nullptr;
  dlerror();
  found_.store(true);
}

// With its default settings UCX writes jumps over glibc's functions as it is loaded.
bool UcxLibrary::sees_calls_inside_glibc() const {
  struct Trial {
    pthread_t thread = pthread_self();
    int events = 0;
  } trial;
  Handler* const count = [](int, void*, void* argument) {
    auto& own = *static_cast<Trial*>(argument);
    if (pthread_equal(own.thread, pthread_self()) != 0) ++own.events;
  };
  const auto is_seen = [&](const char* name, auto... arguments) {
    trial.events = 0;
    reinterpret_cast<int (*)(decltype(arguments)...)>(hooks::search_order::in_glibc(name))(
        arguments...);
    return trial.events != 0;
  };
  if (set_handler_(kUnmappedEvent, 0, count, &trial) != 0) return false;
  void* const page = map_private(page_size());
  const bool sees_discards =
      page != nullptr && is_seen("madvise", page, page_size(), MADV_DONTNEED);
  const bool sees_unmaps = page != nullptr && is_seen("munmap", page, page_size());
  unset_handler_(kUnmappedEvent, count, &trial);
  return sees_discards && sees_unmaps;
}

void UcxLibrary::notify_all() {
  for (UcxLibrary& library : libraries) {
    if (library.identity_.load() == nullptr) return;
    if (library.attached_.load()) library.notify();
  }
}

// With neither our hooks nor the module, UCX's own hooks may see more than we do.
bool UcxLibrary::attach() {
  static constinit notifier::HookCallbacks callbacks{.before_call = notify_all};
  if (attached_.load()) return true;
  const SavedErrno saved;
  if (!settings().ucx || report_unmap_ == nullptr || declare_external_ == nullptr ||
      set_handler_ == nullptr || unset_handler_ == nullptr || start() != 0 ||
      (pinwatch_features() & (PINWATCH_HAS_HOOKS | PINWATCH_HAS_MODULE)) == 0) {
    return false;
  }
  // UCX then installs no further hooks. Those of its mode "reloc" would bypass ours. With the
  // module alone, only they tell an inline lookup of an unmap before the call returns.
  if ((pinwatch_features() & PINWATCH_HAS_HOOKS) != 0 || !looks_up_inline_) {
    declare_external_(kUnmappedEvent);
  }
  using AfterFree = notifier::Watch::AfterFree;
  const AfterFree if_unpatched = looks_up_inline_ ? AfterFree::kInvalidate : AfterFree::kRevalidate;
  after_free_ = sees_calls_inside_glibc() ? AfterFree::kKeep : if_unpatched;
  notifier::hook_callbacks::add(callbacks);
  attached_.store(true);
  return true;
}

}  // namespace pinwatch::preload
