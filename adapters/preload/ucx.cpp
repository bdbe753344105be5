// Makes pinwatch the source of UCX's unmap events. Once they are declared external, UCX patches no
// code for them.
//
// Its headers differ from version to version, so the few prototypes here are our own.
#include <pinwatch/pinwatch.h>

#include "adapters/middleware/mirror.h"
#include "adapters/preload/next.h"
#include "adapters/preload/settings.h"
#include "notifier/companions.h"

namespace pinwatch::preload {
namespace {

constexpr const char* kLibrary = "libucs.so.0";
constexpr int kUnmappedEvent = 1 << 17;  // UCM_EVENT_VM_UNMAPPED

constinit LazyFunction<void(int)> declare_external{"libucm.so.0", "ucm_set_external_event"};
constinit LazyFunction<void(void*, size_t)> report_unmap{"libucm.so.0", "ucm_vm_munmap"};

constinit middleware::Mirror mirror(trace::Kind::kUcx, [](Range pages) {
  report_unmap.get()(pages.pointer(), pages.size());
});

constinit std::atomic<bool> attached{false};
PINWATCH_THREAD_LOCAL bool in_lookup = false;

// Without hooks, its own may well see more than we do.
void attach() {
  static constinit notifier::Companion companion{.posted = [] { mirror.tell(); }};
  if (attached.load() || !settings().ucx || declare_external.get() == nullptr ||
      report_unmap.get() == nullptr || mirror.start() != 0 ||
      (pinwatch_features() & PINWATCH_HAS_HOOKS) == 0) {
    return;
  }
  notifier::companions::add(companion);
  attached.store(true);
  declare_external.get()(kUnmappedEvent);
}

// The argument after the length is a protection in older versions, and an alignment in newer ones.
Range will_register(Range bytes, uintptr_t fourth) {
  const auto alignment = static_cast<uint32_t>(fourth);
  return alignment > page_size() && std::has_single_bit(alignment) ? bytes.aligned(alignment)
                                                                   : bytes;
}

}  // namespace

extern "C" {

PINWATCH_EXPORT int ucs_rcache_create(const void* parameters, const char* name, void* statistics,
                                      void** cache) {
  attach();
  return call_next<ucs_rcache_create>(kLibrary, "ucs_rcache_create", parameters, name, statistics,
                                      cache);
}

// Older versions have six arguments. The seventh is then whatever lies on the stack, and is not
// used.
[[gnu::no_sanitize_address]] PINWATCH_EXPORT int ucs_rcache_get(void* cache, void* address,
                                                                size_t length, uintptr_t fourth,
                                                                uintptr_t fifth, uintptr_t sixth,
                                                                uintptr_t seventh) {
  // A cache that misses may ask another, for memory that we have just dealt with.
  const bool nested = std::exchange(in_lookup, true);
  const std::optional<Range> bytes = Range::checked(address, length);
  if (!nested && bytes && attached.load()) mirror.prepare_lookup(will_register(*bytes, fourth));
  const int status = call_next<ucs_rcache_get>(kLibrary, "ucs_rcache_get", cache, address, length,
                                               fourth, fifth, sixth, seventh);
  in_lookup = nested;
  return status;
}

}  // extern "C"

}  // namespace pinwatch::preload
