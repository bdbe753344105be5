// What grants and the preload need of a cache beyond its C interface.
#pragma once

#include "cache/backends/device.h"
#include "cache/domains/quarantine.h"
#include "cache/setup.h"
#include "notifier/watch.h"
#include "runtime/worker.h"

namespace pinwatch::cache {

class ClientInterface : public worker::Task {
 public:
  // Returns 0 and sets `found`, or the error that a call on this handle would give.
  static int of(pinwatch_cache* handle, ClientInterface*& found);

  [[nodiscard]] virtual const Setup& setup() const = 0;
  // Null if the cache has no domain 0. The quarantine is that domain's, too.
  [[nodiscard]] virtual const Device* first_device() const = 0;
  [[nodiscard]] virtual const Quarantine& quarantine() const = 0;
  // Tries the failed deregistrations again, and returns 0 if none is left.
  virtual int retry_deregistrations() = 0;

  // While it has clients, the cache cannot be closed or lose domain 0. Their changes pair with
  // pinwatch_cache_close().
  std::atomic<size_t> clients{0};

 protected:
  ~ClientInterface() = default;
};

// pinwatch_cache_open_verbs() with Setup::registers_as_asked.
PINWATCH_EXPORT int open_for_preload(ibv_pd* pd, const pinwatch_cache_options& options,
                                     pinwatch_cache** cache);

size_t pinned_bytes(const pinwatch_region& region);

// The holder keeps this lease, but no longer promises that its bytes keep their pages. If an
// uncached region has served others on that promise, it stops.
void withdraw_promise(const pinwatch_lease& lease);

// A lease on a region that has only the pages of these bytes, and no other lease of this kind. So
// its key and its pinned pages are as a plain registration's. False if there is none to be had.
PINWATCH_EXPORT bool acquire_exclusive(pinwatch_cache* handle, Range bytes, uint32_t access,
                                       bool may_register, pinwatch_lease& lease);
PINWATCH_EXPORT void release_exclusive(pinwatch_lease& lease);

// Does what notifier::arm_guard() does, for some bytes of a leased region, or of none. It makes no
// system call if that region is watched.
[[nodiscard]] PINWATCH_EXPORT int arm_guard(notifier::Watch& watch, Range bytes,
                                            const pinwatch_region* leased,
                                            notifier::Sharing& sharing, bool is_pinned);

// Whether libibverbs keeps registered pages from children, as it does after ibv_fork_init. Asking
// makes it too late to turn that on, just as registering does, so ask only right before a
// registration.
PINWATCH_EXPORT bool fork_protection_is_on();

}  // namespace pinwatch::cache
