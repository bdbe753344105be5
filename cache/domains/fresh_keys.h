// Stands between a cache and one backend, and lets no region with remote rights have an rkey that
// is in quarantine.
//
// The driver chooses a registration's key. If it repeats one, that registration is undone at once.
// For the next quarantine's length, each is then preceded by a trial on memory of ours: a trial
// that draws a key in quarantine is parked, so that the driver has to find another.
//
// A trial takes one page. Some drivers, such as mlx5, keep their free keys by size. That shows when
// a key repeats right after a good trial, and from then on a trial is as long as its registration.
// That memory counts against the pin budget. Where it would not fit, as for a large region of a
// GPU, the registration waits for the key to leave quarantine.
#pragma once

#include <array>

#include "base/containers/arena.h"
#include "base/containers/list.h"
#include "base/containers/per_thread.h"
#include "base/lock.h"
#include "cache/backends/device.h"
#include "cache/domains/quarantine.h"
#include "cache/setup.h"

namespace pinwatch::cache {

class FreshKeys {
 public:
  FreshKeys(const Setup& setup, const Device& device, PerThread<bool>& in_deregister)
      : setup_(setup), device_(device), in_deregister_(in_deregister) {}
  ~FreshKeys() { arena_.unmap_all(); }

  [[nodiscard]] const Quarantine& quarantine() const { return quarantine_; }

  // These call the backend, so no cache's lock may be held. Errors are negative.
  // An owned region stands for a plain registration, so it takes a key in quarantine before it
  // would fail or wait for another.
  int register_range(pinwatch_region& region, bool is_owned);
  int deregister(const pinwatch_region& region) const;
  // Deregisters a key that no region keeps. After a failure it is parked, and so tried again.
  void discard(const pinwatch_region& region);
  // Tries each key again that the backend has refused to deregister, until it refuses one.
  int retry_refused() { return unpark(kOnlyRefused); }
  int unpark_all() { return unpark(sys::kNever); }
  // For when locked memory is short. The keys stay in quarantine.
  void unpark_some() { unpark(sys::kNever - 1); }
  int unpark_due() { return unpark(sys::now()); }
  // When that next has something to do.
  sys::Nanos due_at();

  void add_to(pinwatch_stats& stats);

 private:
  struct Parked {
    pinwatch_region region{};
    bool is_trial = false;  // no peer was ever given its key
    bool was_refused = false;
    sys::Nanos until = 0;
    ListLink<Parked> link;
  };

  int register_with_fresh_key(pinwatch_region& region, bool may_wait);
  int call_register(pinwatch_region& region) const;
  int call_deregister(const pinwatch_region& region) const;
  int park_repeats(const pinwatch_region& wanted);
  int place_trial(const pinwatch_region& wanted, pinwatch_region& trial);
  bool pin_scratch(size_t order, const pinwatch_region& wanted);
  Parked* reserve(size_t most);
  void deregister_later(const pinwatch_region& region);
  void drop(Parked& reserved);
  void park(Parked& reserved, sys::Nanos duration);
  static constexpr sys::Nanos kOnlyRefused = 0;
  int unpark(sys::Nanos due_by);

  const Setup& setup_;
  const Device& device_;
  PerThread<bool>& in_deregister_;
  const Quarantine quarantine_{device_.protection_domain, setup_.quarantine};
  std::atomic<sys::Nanos> tries_until_{0};  // all three are relaxed
  std::atomic<uint64_t> repeats_{0};
  std::atomic<bool> keys_go_by_size_{false};

  Lock<LockRank::kLeaf> lock_;  // never held around the backend, and its holder takes no other
  Arena arena_;
  Pool<Parked> pool_{};
  List<Parked, &Parked::link> parked_;
  size_t reserved_ = 0;              // includes the parked
  std::array<void*, 64> scratch_{};  // the memory for trials, by the logarithm of its size
  std::array<size_t, 64> pinned_of_scratch_{};  // the most that a trial has pinned of each
  size_t refused_ = 0;                          // they come first in `parked_`
  size_t unparking_ = 0;
  Condition unparked_;
};

}  // namespace pinwatch::cache
