#include "adapters/ucx/library.h"

#include <pinwatch/pinwatch.h>

#include <array>

#include "adapters/preload.h"
#include "notifier/notifier.h"

namespace pinwatch::preload {
namespace {

constexpr const char* kCreateCache = "ucs_rcache_create";

constinit std::array<UcxLibrary, 16> libraries;

template <class Function>
void look_up(const link_map& scope, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(search_order::in_scope_of(scope, name));
}

}  // namespace

UcxLibrary* UcxLibrary::used_by(const void* caller) {
  const SavedErrno saved;
  void* const function = search_order::definition_for(caller, kCreateCache);
  const link_map* const scope = object_of(function);
  if (scope == nullptr) return nullptr;
  for (UcxLibrary& library : libraries) {
    void* known = nullptr;
    if (library.identity_.compare_exchange_strong(known, function)) {
      library.find_functions(*scope);
    } else if (known != function) {
      continue;
    }
    sys::poll_until(sys::kNever, [&] { return library.found_.load(); });
    return &library;
  }
  return nullptr;
}

void UcxLibrary::find_functions(const link_map& scope) {
  keep_loaded(scope);  // for as long as we send it events
  look_up(scope, kCreateCache, create_cache);
  look_up(scope, "ucs_rcache_get", get_region);
  look_up(scope, "ucm_vm_munmap", report_unmap_);
  look_up(scope, "ucm_set_external_event", declare_external_);
  // From 1.14 its other libraries search the cache themselves, for which it exports this.
  looks_up_inline_ = search_order::in_scope_of(scope, "ucs_mem_region_destroy_internal") != nullptr;
  found_.store(true);
}

void UcxLibrary::notify_all() {
  for (UcxLibrary& library : libraries) {
    if (library.identity_.load() == nullptr) return;
    if (library.attached_.load()) library.notify();
  }
}

bool UcxLibrary::attach() {
  static constinit notifier::HookCallbacks callbacks{.before_call = notify_all};
  if (attached_.load()) return true;
  const SavedErrno saved;
  const char* obstacle = obstacle_to_middleware(settings().ucx);
  if (report_unmap_ == nullptr || declare_external_ == nullptr) {
    obstacle = "this version is not known";
  }
  if (obstacle == nullptr && start() != 0) obstacle = kCannotStart;
  if (!summary::note(summary::Adapter::kUcx, obstacle)) return false;
  // UCX then installs no further hooks. With the module alone, only those tell an inline lookup of
  // an unmap before the call returns.
  if ((pinwatch_features() & PINWATCH_HAS_HOOKS) != 0 || !looks_up_inline_) {
    declare_external_(kUnmappedEvent);
  }
  notifier::hook_callbacks::add(callbacks);
  attached_.store(true);
  return true;
}

}  // namespace pinwatch::preload
