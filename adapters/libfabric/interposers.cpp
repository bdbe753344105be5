// Imports our monitor just before libfabric could make a cache, or anyone else could import one.
#include <pinwatch/pinwatch.h>
#include <rdma/fabric.h>
#include <strings.h>

#include <cstdlib>
#include <cstring>

#include "adapters/libfabric/transfers.h"
#include "adapters/preload.h"

namespace pinwatch::preload {
namespace {

constexpr const char* kLibrary = "libfabric.so.1";

constinit std::atomic<bool> uses_opx{false};

const char* obstacle_to_attaching() {
  constexpr const char* kOmniPath = "the cache of the provider opx never asks its monitor";
  if (uses_opx.load()) return kOmniPath;
  if (std::getenv("FI_MR_CACHE_MONITOR") != nullptr) return "FI_MR_CACHE_MONITOR is set";
  if (const char* obstacle = obstacle_to_middleware(settings().libfabric)) return obstacle;
  const int error = pinwatch_attach_libfabric();
  if (error == -EOPNOTSUPP) return kOmniPath;
  return error != 0 ? "libfabric has refused our monitor" : nullptr;
}

bool attach() { return summary::note(summary::Adapter::kLibfabric, obstacle_to_attaching()); }

}  // namespace

extern "C" {

PINWATCH_EXPORT int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric, void* context) {
  if (attr != nullptr && attr->prov_name != nullptr &&
      strcasestr(attr->prov_name, "opx") != nullptr) {
    uses_opx.store(true);
  }
  attach();
  return open_and_follow(
      [&] { return call_next<fi_fabric>(kLibrary, "fi_fabric", attr, fabric, context); }, fabric);
}

// To a middleware that has a monitor of its own, libfabric then looks like one that takes none.
PINWATCH_EXPORT int fi_open(uint32_t version, const char* name, void* attr, size_t attr_len,
                            uint64_t flags, fid** fid, void* context) {
  if (name != nullptr && strcasecmp(name, "mr_cache") == 0 && attach()) return -ENOSYS;
  return call_next<fi_open>(kLibrary, "fi_open", version, name, attr, attr_len, flags, fid,
                            context);
}

}  // extern "C"

}  // namespace pinwatch::preload
