// The notifier as the owners of watches use it: the cache, grants and the adapters.
#pragma once

#include <atomic>

#include "notifier/hook_callbacks.h"
#include "notifier/mapping_info.h"
#include "notifier/mode.h"

namespace pinwatch::notifier {

// What an open() says of the hooks. Once one has allowed them, they stay.
enum class Hooks : uint8_t { kAllowed, kRefused, kUnlessRefused };

// Each cache and each notifier calls open() before any other call here, and close() at its end.
// open() puts the hooks in, and starts the kernel source. It returns -EINVAL if an environment
// variable has a bad value, and -ENODEV if one asks for the kernel module in vain. The last close()
// ends all threads.
int open(Hooks hooks);
void close();
// open() for an adapter that stays until the process ends.
PINWATCH_EXPORT int start();
// At load. A tool and the GPU source need the hooks before the first registration.
void start_hooks_if_needed_now();
// Zero before open(), and different in the child of a fork.
PINWATCH_EXPORT uint32_t fork_generation();
// The notifier's bits of enum pinwatch_feature.
int features();

struct Armed {
  // -EFAULT: part of the range is not mapped. -EOPNOTSUPP: no source can watch it. -EAGAIN: it is
  // changing, or the pages outside the caller's range cannot be trusted.
  int error = 0;
  MappingInfo memory;

  // Why the memory cannot be cached, after an error or if the watch could not be published.
  [[nodiscard]] trace::Reason reason() const;
};

enum class Purpose : uint8_t {
  kWatch,
  kRegistration,  // the caller's pages are pinned, or about to be
  kCache,         // the same, and a needless invalidation costs only another registration
};

// Whether the owner registers the pages after arm(), on the same thread.
enum class Registers : bool { kNoMore, kNext };

// Starts to watch `range`, which may be wider than the part that the caller owns. After a success,
// pages that are pinned there are the mapped ones for as long as may_use() returns true. disarm()
// must follow, whatever the result.
PINWATCH_EXPORT Armed arm(Watch& watch, Range range, Range callers_range,
                          Purpose purpose = Purpose::kWatch,
                          Registers registers = Registers::kNoMore);

// With Registers::kNext, this must follow the registration. The module then records the pages.
void note_registered(Watch& watch, Paging paging);

// For a watch that was armed earlier, maybe on another thread, and noted as Paging::kOnDemand. The
// calling thread pins its pages next, and note_registered() must follow. False if they are gone.
bool prepare_to_pin(Watch& watch);

// Arms and publishes a watch that revokes a key when it is notified, and so must not be notified of
// an unmap by the address's previous owner. `sharing` is set before the watch's first notification.
// The errors are those of arm(). After -EOPNOTSUPP the memory is watched as far as it can be, and
// after any other not at all. An attempt can take 10 ms.
[[nodiscard]] PINWATCH_EXPORT int arm_guard(Watch& watch, Range range, Sharing& sharing,
                                            bool is_pinned, int attempts = 8);
// Does the same with no system call, for a part of another watch that stays armed for longer.
void arm_guard_within(Watch& watch, Range range, const Watch& outer);
// In place of arm(), with no look at the memory. The watch is told only of the changes that are
// reported anyway, so its owner must not depend on it.
void arm_without_source(Watch& watch, Range range);

// Once it has returned, the watch is not notified again. It does nothing to an unarmed watch.
// userfaultfd keeps the watch's mappings for a moment, unless give_up_unwatched_mappings() follows.
PINWATCH_EXPORT void disarm(Watch& watch);
void give_up_unwatched_mappings();

// From now on, watches are also notified of what a hooked call really did, with Stage::kAfter.
PINWATCH_EXPORT void want_confirmations();

// Returns once every memory change whose call has returned is applied to the watches.
PINWATCH_EXPORT void wait_for_events();
// The same without the module's events, which each watch's mark shows.
void wait_for_unmarked_events();

// Whether no memory change whose call has returned has invalidated the watch.
bool is_valid(Watch& watch);

// Returns whether `part` of the watch still has its pages.
bool may_use(Watch& watch, Range part);

// While it is held no watch is notified, so its holder can read what Watch::changed() has written.
struct EventLock {
  PINWATCH_EXPORT static void lock();
  PINWATCH_EXPORT static void unlock();
};

// Invalidates the watches in a range, for pinwatch_invalidate().
void request_invalidation(Range range);

}  // namespace pinwatch::notifier
