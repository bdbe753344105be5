#include "adapters/preload.h"

#include <link.h>

#include <atomic>
#include <string_view>

#include "notifier/notifier.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

constinit std::atomic<bool> seen{false};    // publishes nothing
constinit std::atomic<bool> opened{false};  // publishes nothing

// Under RTLD_DEEPBIND even the call of open bypasses us. But libibverbs loads its providers only
// when it is asked for devices.
bool has_a_provider() {
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    if (std::string_view(object->l_name).find("-rdmav") != std::string_view::npos) return true;
  }
  return false;
}

[[gnu::destructor]] void unload() {
  if (seen.load() || !(opened.load() || has_a_provider())) return;
#ifdef PINWATCH_HAS_VERBS_HEADERS
  sys::print_error(
      "an RDMA device was opened and no registration was seen: libibverbs is linked statically or "
      "opened with RTLD_DEEPBIND");
#else
  sys::print_error(
      "an RDMA device was opened and no registration was seen: this preload was built without the "
      "headers of libibverbs");
#endif
}

}  // namespace

void note_that_verbs_are_seen() {
  if (!seen.load(std::memory_order_relaxed)) seen.store(true, std::memory_order_relaxed);
}

void note_opened(const char* path) {
  if (!std::string_view(path).starts_with("/dev/infiniband/uverbs")) return;
  opened.store(true);
  if (trace::active()) trace::ring().devices_opened.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace pinwatch::preload
