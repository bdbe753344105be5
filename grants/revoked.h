#pragma once

#include "base/checks.h"
#include "grants/grant.h"

namespace pinwatch::grants {

// The grants that are revoked and not fenced yet, and when it is time to fence them. Such a grant
// is either in a chain, or *waiting* in its Queue. The class needs the pool's lock.
class RevokedGrants {
 public:
  RevokedGrants(const PoolSetup& setup, pinwatch_pool_counters& counts)
      : setup_(setup), counts_(counts) {}

  void add(Grant& grant) {
    all_.append(grant);
    ++(grant.spent ? counts_.spent : counts_.dirty);
  }

  void remove(Grant& grant) {
    PINWATCH_ASSERT(grant.chain == nullptr);
    // Its memory may have gone while pinwatch_grant was failing.
    if (GrantList unused; grant.is_waiting) take(grant, unused);
    all_.remove(grant);
    --(grant.spent ? counts_.spent : counts_.dirty);
  }

  [[nodiscard]] const auto& all() const { return all_; }

  void mark_urgent(Grant& grant) {
    if (!std::exchange(grant.urgent, true) && grant.is_waiting) ++urgent_waiting_;
  }

  void make_wait(Grant& grant) {
    PINWATCH_ASSERT(grant.revoked() && !grant.is_waiting && grant.chain == nullptr);
    grant.queue->waiting.append(grant);
    grant.is_waiting = true;
    ++waiting_;
    if (grant.urgent) ++urgent_waiting_;
  }

  // Moves a waiting grant to another list.
  void take(Grant& grant, GrantList& list) {
    PINWATCH_ASSERT(grant.is_waiting);
    grant.queue->waiting.remove(grant);
    grant.is_waiting = false;
    --waiting_;
    if (grant.urgent) --urgent_waiting_;
    list.append(grant);
  }

  [[nodiscard]] bool any_waiting() const { return waiting_ != 0; }
  [[nodiscard]] bool is_over_a_threshold() const {
    return any_waiting() && (5 * waiting_ >= setup_.options.max_grants ||
                             counts_.unused_bytes >= setup_.max_unused_bytes);
  }
  // Whether the next grant's chain should carry invalidations.
  [[nodiscard]] bool wants_a_flush() const {
    return is_over_a_threshold() ||
           (any_waiting() && sys::now() - all_.first()->revoked_at >= idle_time() / 2);
  }

  // The worker pauses after a fence has failed.
  void note_failure() {
    ++counts_.failures;
    not_before_ = sys::now() + kDelay;
  }

  // When the worker must fence every waiting grant. Over a threshold, it first gives the next
  // grant's chain some time to do that, because a chain keeps the windows.
  sys::Nanos next_flush() {
    over_since_ = is_over_a_threshold() ? std::min(over_since_, sys::now()) : sys::kNever;
    if (!any_waiting()) return sys::kNever;
    const sys::Nanos due = all_.first()->revoked_at + idle_time();
    return std::max(not_before_,
                    over_since_ != sys::kNever ? std::min(due, over_since_ + kDelay) : due);
  }
  [[nodiscard]] sys::Nanos next_urgent_fence() const {
    return urgent_waiting_ != 0 ? not_before_ : sys::kNever;
  }

 private:
  static constexpr sys::Nanos kDelay = 100 * sys::kMillisecond;

  [[nodiscard]] sys::Nanos idle_time() const { return setup_.options.idle_ms * sys::kMillisecond; }

  const PoolSetup& setup_;
  pinwatch_pool_counters& counts_;
  List<Grant, &Grant::revoked_link> all_;  // in the order of their revokes
  size_t waiting_ = 0;
  size_t urgent_waiting_ = 0;
  sys::Nanos over_since_ = sys::kNever;
  sys::Nanos not_before_ = 0;
};

}  // namespace pinwatch::grants
