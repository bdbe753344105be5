// Checks each lookup in Open MPI's own cache, rcache/grdma, which btl/uct and btl/ofi use. Its own
// hooks stay, and we add the memory changes that they miss.
#include <cstring>

#include "adapters/detours.h"
#include "adapters/external_cache_monitor.h"
#include "adapters/preload.h"

namespace pinwatch::preload {
namespace {

// The start of mca_rcache_base_module_t.
struct CacheModule {
  void* component;
  int (*look_up)(CacheModule* module, void* address, size_t length, uint32_t flags, int32_t access,
                 void** entry);
};
using CreateCache = CacheModule*(const char* name, void* user, void* resources);
using ReportRelease = void(void* address, size_t length, bool is_from_allocator);

// Unless the program has asked for threads, the cache's lists have no lock.
class OpenMpiMonitor final : public middleware::ExternalCacheMonitor {
 public:
  constexpr OpenMpiMonitor() : ExternalCacheMonitor(trace::Kind::kOpenMpi, Drops::kOnlyInLookups) {}

  std::atomic<ReportRelease*> report_release{nullptr};  // the cache's creation pairs with drop()

 private:
  // Open MPI ends the job if an entry in use starts at this address, and also drops the entries
  // that only touch the range. One byte less at each end avoids both.
  void drop(Range pages) override {
    report_release.load()(pointer_to(pages.start + 1), pages.size() - 2, true);
  }
};
constinit OpenMpiMonitor monitor;

struct LookUp {
  int operator()(auto* original, CacheModule* module, void* address, size_t length,
                 auto... rest) const {
    const std::optional<Range> bytes = Range::checked(address, length);
    if (!bytes) return original(module, address, length, rest...);
    const auto lookup = monitor.prepare_lookup(*bytes);
    const int status = original(module, address, length, rest...);
    monitor.finish_lookup(lookup);
    return status;
  }
};

}  // namespace

extern "C" PINWATCH_EXPORT CacheModule* mca_rcache_base_module_create(const char* name, void* user,
                                                                      void* resources) {
  void* const create = search_order::definition_for(__builtin_return_address(0), __func__);
  if (create == nullptr) return nullptr;
  CacheModule* const made = reinterpret_cast<CreateCache*>(create)(name, user, resources);
  if (made == nullptr || std::strcmp(name, "grdma") != 0) return made;
  const SavedErrno saved;
  void* const report = search_order::in_scope_of(*object_of(create), "opal_mem_hooks_release_hook");
  const char* const obstacle =
      report == nullptr ? "this version is not known" : obstacle_to_middleware(settings().open_mpi);
  if (summary::note(summary::Adapter::kOpenMpi, obstacle)) {
    monitor.report_release.store(reinterpret_cast<ReportRelease*>(report));
    divert_through<LookUp>(made->look_up);
  }
  return made;
}

}  // namespace pinwatch::preload
