// The rules that a build with PINWATCH_CHECKS enforces as it runs. A broken rule is named on stderr
// and aborts the process. In any other build, all of this compiles to nothing.
#pragma once

#include <array>
#include <cstdint>

#include "base/export.h"
#include "base/scoped.h"

#define PINWATCH_ASSERT(condition)                                                         \
  (PINWATCH_CHECKS ? pinwatch::checks::require(                                            \
                         condition, __FILE__ ":" PINWATCH_QUOTE(__LINE__) ": " #condition) \
                   : void())

namespace pinwatch {

// A thread may wait for a lock only while it holds none of the same or a later rank.
enum class LockRank : uint8_t {
  kHandle,            // of a notifier, a pool or an adapter; a backend's callback may nest these
  kRegistrations,     // the preload's memory regions
  kDomains,           // the preload's protection domains
  kBinder,            // the windows and the queue pair of one of those
  kFailures,          // the preload's revoked keys and connected queue pairs
  kExternalCache,     // the watches for UCX or libfabric
  kUmmunotifyDevice,  // a hook may try to take it
  kSanitizer,         // a hook may try to take it
  kStartUp,
  kCache,  // the holder of this or one of the next three must not allocate
  kCode,   // of those who write the hooks into glibc
  kDelivery,
  kRegistry,  // a hook may try to take it
  kLeaf,
};

namespace checks {

struct ThreadState {
  bool in_hook = false;
  std::array<uint8_t, static_cast<size_t>(LockRank::kLeaf) + 1> held{};  // a count for each rank
};

PINWATCH_EXPORT void require(bool holds, const char* rule);
PINWATCH_EXPORT void before_lock(LockRank rank, bool waits);
PINWATCH_EXPORT void count_held(LockRank rank, int change);
PINWATCH_EXPORT void before_allocation();
PINWATCH_EXPORT ThreadState exchange_state(ThreadState state);

// A scope starts with no lock counted, because a signal handler can run while its thread holds any.
template <bool kInHook>
class Scope : Immovable {
 public:
  Scope() {
    if (PINWATCH_CHECKS) outer_ = exchange_state({.in_hook = kInHook});
  }
  ~Scope() {
    if (PINWATCH_CHECKS) exchange_state(outer_);
  }

 private:
  ThreadState outer_;
};

using InHook = Scope<true>;      // the thread must neither allocate nor wait for a lock
using NotInHook = Scope<false>;  // around the program's own code, when a hook calls that

}  // namespace checks
}  // namespace pinwatch
