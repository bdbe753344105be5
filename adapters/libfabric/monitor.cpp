// A memory monitor for libfabric's cache. libfabric asks the monitor before each hit, so a late
// notification does no harm. The opx provider has a cache that does not ask, so it is left its own
// monitor.
#include <glob.h>
#include <pinwatch/pinwatch.h>
#include <rdma/fabric.h>
#include <rdma/fi_ext.h>

#include <mutex>

#include "adapters/external_cache_monitor.h"
#include "base/loader/loader.h"
#include "base/scoped.h"

namespace pinwatch::middleware {
namespace {

constinit auto open_object = PINWATCH_LAZY("libfabric.so.1", fi_open);
constinit fid_mem_monitor monitor{};
constinit Lock<LockRank::kHandle> attaching;
constinit bool attached = false;

class FabricMonitor final : public ExternalCacheMonitor {
 public:
  constexpr FabricMonitor() : ExternalCacheMonitor(trace::Kind::kLibfabric) {}

 private:
  void drop(Range pages) override {
    monitor.import_ops->notify(&monitor, pages.pointer(), pages.size());
  }
};
constinit FabricMonitor cache_monitor;

// The monitor is chosen before any provider is, and opx runs only on these cards.
bool machine_has_omni_path() {
  glob_t found{};
  const bool has = glob("/dev/hfi1_*", GLOB_NOSORT, nullptr, &found) == 0;
  globfree(&found);
  return has;
}

Range range_of(const void* address, size_t length) {
  return Range::clamped(address_of(address), length);
}

constinit fi_ops_mem_monitor operations{
    .size = sizeof(fi_ops_mem_monitor),
    .start = [](fid_mem_monitor*) { return 0; },
    .stop = [](fid_mem_monitor*) {},
    .subscribe =
        [](fid_mem_monitor*, const void* address, size_t length) {
          return length != 0 && cache_monitor.subscribe(range_of(address, length)) ? 0
                                                                                   : -EOPNOTSUPP;
        },
    .unsubscribe = [](fid_mem_monitor*, const void*, size_t) {},
    .valid = [](fid_mem_monitor*, const void* address,
                size_t length) { return cache_monitor.is_valid(range_of(address, length)); }};

// When libfabric initialises itself, it replaces any monitor that was imported before. Asking for
// its parameters makes it initialise now.
void have_it_set_up() {
  static constinit auto get = PINWATCH_LAZY("libfabric.so.1", fi_getparams);
  static constinit auto give_back = PINWATCH_LAZY("libfabric.so.1", fi_freeparams);
  fi_param* parameters = nullptr;
  int count = 0;
  if (get.get()(&parameters, &count) == 0 && parameters != nullptr) give_back.get()(parameters);
}

}  // namespace

extern "C" PINWATCH_EXPORT int pinwatch_attach_libfabric() {
  const SavedErrno saved;
  if (open_object.get() == nullptr) return -ELIBACC;
  if (machine_has_omni_path()) return -EOPNOTSUPP;
  if (const int error = cache_monitor.start()) return error;
  have_it_set_up();
  const std::lock_guard guard(attaching);
  if (attached) return 0;
  fid* cache = nullptr;
  if (open_object.get()(FI_VERSION(1, 13), "mr_cache", nullptr, 0, 0, &cache, nullptr) != 0) {
    return -ELIBACC;
  }
  monitor.fid.fclass = FI_CLASS_MEM_MONITOR;
  monitor.export_ops = &operations;
  const int error = fi_import_fid(cache, &monitor.fid, 0);
  fi_close(cache);
  attached = error == 0;
  if (attached) keep_loaded(*object_of(open_object.get()));  // the worker thread will call it
  return error;
}

}  // namespace pinwatch::middleware
