// One copy of UCX. A Python wheel brings its own, under another name and outside the global scope.
//
// Its headers differ from version to version, so the few prototypes here are our own.
#pragma once

#include <link.h>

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

  void find_functions(const link_map& library);
  static void notify_all();

  void (*report_unmap_)(void* address, size_t length) = nullptr;
  void (*declare_external_)(int events) = nullptr;
  bool looks_up_inline_ = false;

  std::atomic<void*> identity_{nullptr};  // its create_cache, which claims it
  std::atomic<bool> found_{false};        // find_functions() pairs with used_by()
  std::atomic<bool> attached_{false};     // attach() pairs with notify_all()
};

}  // namespace pinwatch::preload
