// The notifier as the owners of watches use it: the cache, grants and the adapters.
#pragma once

#include <atomic>

#include "notifier/mapping_info.h"

namespace pinwatch::notifier {

// Starts the event sources, once in each process, and must come before every other call here.
// Returns -EINVAL if an environment variable has a bad value, and -ENODEV if one asks for the
// kernel module in vain.
PINWATCH_EXPORT int start();
// Zero before start(), and different in the child of a fork.
uint32_t fork_generation();
// The notifier's bits of enum pinwatch_feature.
int features();
// Whether the kernel module is the event source.
bool has_module();
// Whether this process's calls of ftruncate, fallocate and the like are seen.
bool sees_own_truncations();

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
// It has the errors of arm(). After -EOPNOTSUPP the memory is watched as far as it can be, and
// after any other not at all. An attempt can take 10 ms.
[[nodiscard]] PINWATCH_EXPORT int arm_guard(Watch& watch, Range range, Sharing& sharing,
                                            bool is_pinned, int attempts = 8);
// Does the same with no system call, for a part of another watch that stays armed for longer.
void arm_guard_within(Watch& watch, Range range, const Watch& outer);

// Whether that memory will be watched again.
enum class Again : uint8_t { kUnlikely, kSoon, kSoonIfAFile };

// Once it has returned, the watch is not notified again. It does nothing to an unarmed watch.
PINWATCH_EXPORT void disarm(Watch& watch, Again again = Again::kUnlikely);

// Lets the notifier leave work to the worker thread, which the caller has started.
PINWATCH_EXPORT void use_worker();

// From now on, watches are also notified of what a hooked call really did, with Stage::kAfter.
PINWATCH_EXPORT void want_confirmations();

// Returns once every memory change whose call has returned is applied to the watches.
PINWATCH_EXPORT void wait_for_events();
// The same without the module's events, which each watch's mark shows.
void wait_for_unmarked_events();

// Whether the module has had no event for the watch, which must be valid. It is one load.
bool is_unmarked(const Watch& watch);
// Whether no memory change whose call has returned has invalidated the watch.
bool is_valid(const Watch& watch);

// Returns whether `part` of the watch still has its pages.
bool may_use(Watch& watch, Range part);

// While it is held no watch is notified, so its holder can read what Watch::changed() has written.
struct EventLock {
  PINWATCH_EXPORT static void lock();
  PINWATCH_EXPORT static void unlock();
};

// Invalidates the watches in a range, for pinwatch_invalidate().
void request_invalidation(Range range);

// The module's counter moves before each change of watched memory. It is at the start of what the
// descriptor maps. Without the module, `value` is null.
struct EventCounter {
  const std::atomic<uint64_t>* value = nullptr;
  int descriptor = -1;
};
PINWATCH_EXPORT EventCounter event_counter();
// Moves it for a change that the kernel does not see. Watch::changed() may call this.
PINWATCH_EXPORT void advance_event_counter();

// For adapters that must do work that Watch::changed() may not do under the registry's lock. Each
// may be null. They may run inside an allocator or a signal handler.
struct HookCallbacks {
  void (*before_call)() = nullptr;      // in a hook that has just notified the watches
  void (*after_call)() = nullptr;       // in that hook, after it has forwarded the call
  void (*before_delivery)() = nullptr;  // at the start of a source's Delivery; it must not wait
  std::atomic<bool> added{false};       // publishes nothing
  HookCallbacks* next_in_stack = nullptr;
};

namespace hook_callbacks {
// They are never removed, and a child inherits them. Adding the same ones again does nothing.
PINWATCH_EXPORT void add(HookCallbacks& callbacks);
void call(void (*HookCallbacks::*which)());
}  // namespace hook_callbacks

}  // namespace pinwatch::notifier
