// One copy of UCX. A Python wheel brings its own, under another name and outside the global scope.
//
// Its headers differ from version to version, so the few prototypes here are our own.
#pragma once

#include <atomic>

#include "adapters/external_cache_monitor.h"

namespace pinwatch::preload {

class UcxLibrary final : public middleware::ExternalCacheMonitor {
 public:
  static constexpr int kUnmappedEvent = 1 << 17;  // UCM_EVENT_VM_UNMAPPED

  using CreateCache = int(const void* parameters, const char* name, void* statistics, void** cache);
  // Older versions have six arguments.
  using GetRegion = int(void* cache, void* address, size_t length, uintptr_t, uintptr_t, uintptr_t,
                        uintptr_t);

  constexpr UcxLibrary() : ExternalCacheMonitor(trace::Kind::kUcx) {}

  // The copy that the code at `caller` would have been bound to. Null if there is none.
  static UcxLibrary* used_by(const void* caller);

  // Starts to send events to this copy of UCX. Returns false if pinwatch leaves it alone.
  bool attach();

  CreateCache* create_cache = nullptr;
  GetRegion* get_region = nullptr;

 private:
  void drop(Range pages) override { report_unmap_(pages.pointer(), pages.size()); }
  [[nodiscard]] notifier::Watch::AfterFree after_free() const override { return after_free_; }

  void find_functions(void* scope);
  [[nodiscard]] bool sees_calls_inside_glibc() const;
  static void notify_all();

  using Handler = void(int event, void* details, void* argument);
  void (*report_unmap_)(void* address, size_t length) = nullptr;
  void (*declare_external_)(int events) = nullptr;
  int (*set_handler_)(int events, int priority, Handler* handler, void* argument) = nullptr;
  void (*unset_handler_)(int events, Handler* handler, void* argument) = nullptr;
  bool looks_up_inline_ = false;
  notifier::Watch::AfterFree after_free_{};

  std::atomic<void*> identity_{nullptr};  // its create_cache; claims it, and publishes nothing
  std::atomic<bool> found_{false};        // find_functions() pairs with used_by()
  std::atomic<bool> attached_{false};     // attach() pairs with notify_all()
};

}  // namespace pinwatch::preload
