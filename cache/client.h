// What grants and the preload need of a cache beyond its C interface.
#pragma once

#include "notifier/watch.h"

namespace pinwatch::cache {

// pinwatch_cache_open_verbs() with Setup::registers_as_asked.
PINWATCH_EXPORT int open_for_preload(ibv_pd* pd, const pinwatch_cache_options& options,
                                     pinwatch_cache** cache);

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

// The backends for libibverbs and io_uring pass the preload's interposers by. So the sanitizer sets
// this before the program starts. It is told of each key that they have made, and before they end
// it. `domain` is null for a ring.
using KeyObserver = void(const ibv_pd* domain, int ring, const pinwatch_region& region,
                         bool is_made);
PINWATCH_EXPORT extern KeyObserver* key_observer;

// Whether libibverbs keeps registered pages from children, as it does after ibv_fork_init. Asking
// makes it too late to turn that on, just as registering does, so ask only right before a
// registration.
PINWATCH_EXPORT bool fork_protection_is_on();

}  // namespace pinwatch::cache
