// Revoking, the fence that needs no queue pair, and when each kind of fence is due.
#include <cerrno>

#include "cache/grants/pool.h"
#include "cache/handle.h"

namespace pinwatch::cache::grants {
namespace {

// How long the janitor leaves a flush to the next grant's chain, which keeps the windows.
constexpr sys::Nanos kGrace = 100 * sys::kMillisecond;
constexpr sys::Nanos kRetryDelay = 100 * sys::kMillisecond;

}  // namespace

// Does nothing to one that is revoked already.
void GrantPool::mark_revoked(Grant& grant, pinwatch_end end) {
  if (grant.revoked()) return;
  grant.end = end;
  grant.revoked_at = sys::now();
  grant.spent = grant.window != nullptr && windows_.is_spent(*grant.window);
  (grant.spent ? spent_ : dirty_).append(grant);
  ++(grant.spent ? counts_.spent : counts_.dirty);
  --counts_.active;
  ++counts_.revokes;
  count_holders(*grant.pin, -1, 1);
  if (grant.chain == nullptr) make_wait(grant);
}

void GrantPool::hurry(Grant& grant) {
  if (!std::exchange(grant.urgent, true) && grant.is_waiting) ++urgent_waiting_;
}

void GrantPool::make_wait(Grant& grant) {
  grant.queue->waiting.append(grant);
  grant.is_waiting = true;
  ++waiting_;
  if (grant.urgent) ++urgent_waiting_;
}

void GrantPool::stop_waiting(Grant& grant) {
  grant.queue->waiting.remove(grant);
  grant.is_waiting = false;
  --waiting_;
  if (grant.urgent) --urgent_waiting_;
}

void GrantPool::collect_unmapped() {
  if (unmapped_.load() == nullptr) return;
  for (Grant* grant = unmapped_.exchange(nullptr); grant != nullptr; grant = grant->next_unmapped) {
    grant->in_stack.store(false);
    mark_revoked(*grant, PINWATCH_END_UNMAPPED);
    hurry(*grant);
  }
}

// Leaves the batch empty. Those that could not be fenced wait again.
int GrantPool::take_keys_away(Stage& batch) {
  int error = 0;
  bool deregistered = false;
  const auto give_up = [&](Grant& grant) {
    batch.remove(grant);
    make_wait(grant);
  };
  batch.for_each([&](Grant& grant) {
    if (grant.method == PINWATCH_METHOD_REGISTRATION) {
      pins_.renumber(*grant.pin, 0);  // the region's address is about to be free for another
      pinwatch_release(&grant.lease);
      deregistered = true;
    } else if (grant.window != nullptr && grant.key_state != Key::kInvalid) {
      quarantine_.add(grant.rkey);
      if (const int failure = windows_.close(*grant.window)) {
        error = failure;
        return give_up(grant);
      }
      grant.window = nullptr;
      grant.key_state = Key::kInvalid;
    }
  });
  // A release has no result. The cache keeps what it failed to deregister, and tries it again here.
  if (const int failure = deregistered ? cache_.get().retry_deregistrations() : 0) {
    error = failure;
    batch.for_each([&](Grant& grant) {
      if (grant.method == PINWATCH_METHOD_REGISTRATION) give_up(grant);
    });
  }
  if (error != 0) note_failure();
  const int failure = confirm(batch);
  return error != 0 ? error : failure;
}

// The last step of every fence. Only now are the pages unpinned and the windows used again.
int GrantPool::confirm(Stage& batch) {
  bool has_windows = false;
  bool has_keys = false;
  batch.for_each([&](const Grant& grant) {
    has_keys |= grant.method != PINWATCH_METHOD_LOCAL;
    has_windows |= is_window(grant.method);
  });
  const pinwatch_window_backend& backend = setup_.backend;
  const int error = has_windows && backend.sync != nullptr ? backend.sync(backend.context) : 0;
  if (error != 0) note_failure();
  if (error == 0 && has_keys) ++counts_.fences;
  while (Grant* grant = batch.first()) {
    batch.remove(*grant);
    if (error != 0) {
      make_wait(*grant);
      continue;
    }
    if (is_window(grant->method)) quarantine_.add(grant->rkey);
    dissolve(*grant);
  }
  return as_error(error);
}

void GrantPool::note_failure() {
  ++counts_.failures;
  not_before_ = sys::now() + kRetryDelay;
}

// -EINPROGRESS if all went well, but some that it accepts are in a chain.
template <class Accept>
int GrantPool::fence_now(Accept accept) {
  Stage batch;
  bool in_chain = false;
  for (const auto* list : {&dirty_, &spent_}) {
    list->for_each([&](Grant& grant) {
      if (!accept(grant)) return;
      in_chain |= !grant.is_waiting;
      if (!grant.is_waiting) return;
      stop_waiting(grant);
      batch.append(grant);
    });
  }
  const int error = take_keys_away(batch);
  return error == 0 && in_chain ? -EINPROGRESS : error;
}

int GrantPool::fence_all_now() {
  return fence_now([](const Grant&) { return true; });
}

int GrantPool::fence_one_now(Grant& grant) {
  if (!grant.is_waiting) return -EINPROGRESS;
  Stage batch;
  stop_waiting(grant);
  batch.append(grant);
  return take_keys_away(batch);
}

template <class Attempt>
int GrantPool::patiently(Guard& guard, Attempt attempt) {
  const pinwatch_pool_options& options = setup_.options;
  int error = attempt();
  if (error != -EINPROGRESS) return error;
  guard.unlock();
  sys::poll_until(options.patience_ms * sys::kMillisecond, [&] {
    if (options.progress != nullptr) options.progress(options.progress_argument);
    const std::lock_guard again(lock_);
    return (error = attempt()) != -EINPROGRESS;
  });
  guard.lock();
  return error == -EINPROGRESS ? -ETIMEDOUT : error;
}

int GrantPool::revoke(uint64_t id) {
  const Visit visit(*this);
  Grant* grant = nullptr;
  if (const int error = find_grant(id, grant)) return error;
  if (grant == nullptr || grant->revoked()) return -EALREADY;
  mark_revoked(*grant, PINWATCH_END_REVOKED);
  if (grant->is_sink) {
    hurry(*grant);
    return fence_one_now(*grant);
  }
  // No chain will ever carry these.
  if (grant->method == PINWATCH_METHOD_REGISTRATION && is_over_a_threshold()) {
    fence_now([](const Grant& other) { return !is_window(other.method); });
  }
  return 0;
}

int GrantPool::peer_invalidated(uint32_t rkey, std::optional<uint32_t> pair_number) {
  const Visit visit(*this);
  Grant* grant = by_key_.find(rkey);
  if (grant == nullptr ||
      (pair_number && (grant->queue->pair == nullptr || *pair_number != grant->queue->number))) {
    return -ENOENT;
  }
  mark_revoked(*grant, PINWATCH_END_PEER);
  if (grant->method != PINWATCH_METHOD_WINDOW_2 || grant->key_state == Key::kUnknown) return 0;
  // A posted invalidation still names the window, so that is not free for another grant yet.
  if (grant->key_state == Key::kLive) grant->key_state = Key::kInvalid;
  // With a sync to pay for, it waits for company.
  if (grant->key_state == Key::kInvalid && setup_.backend.sync == nullptr) fence_one_now(*grant);
  return 0;
}

int GrantPool::fence(uint64_t id) {
  notifier::settle();
  Visit visit(*this);
  if (id == PINWATCH_ALL_GRANTS) {
    const sys::Nanos began = sys::now();
    return patiently(visit, [&] {
      return fence_now([&](const Grant& grant) { return grant.revoked_at <= began; });
    });
  }
  return patiently(visit, [&] {
    Grant* grant = nullptr;
    if (const int error = find_grant(id, grant); error != 0 || grant == nullptr) return error;
    return grant->revoked() ? fence_one_now(*grant) : -EBUSY;
  });
}

int GrantPool::close() {
  notifier::settle();
  {
    Visit visit(*this);
    if (counts_.active != 0) return -EBUSY;
    if (const int error = patiently(visit, [&] { return fence_all_now(); })) return error;
    if (const int error = windows_.close_all()) return error;
  }
  janitor::remove(*this);
  living_owners_.for_each([](Owner& owner) { owner.process = Descriptor(); });
  return 0;
}

bool GrantPool::is_over_a_threshold() const {
  return waiting_ != 0 && (5 * waiting_ >= setup_.options.max_grants ||
                           counts_.unused_bytes >= setup_.max_unused_bytes);
}

sys::Nanos GrantPool::oldest_revoke() const {
  return std::min(dirty_.empty() ? sys::kNever : dirty_.first()->revoked_at,
                  spent_.empty() ? sys::kNever : spent_.first()->revoked_at);
}

sys::Nanos GrantPool::idle_time() const { return setup_.options.idle_ms * sys::kMillisecond; }

// Whether the next chain should carry invalidations.
bool GrantPool::wants_a_flush() const {
  return is_over_a_threshold() ||
         (waiting_ != 0 && sys::now() - oldest_revoke() >= idle_time() / 2);
}

sys::Nanos GrantPool::next_flush() {
  if (!is_over_a_threshold()) {
    over_since_ = sys::kNever;
  } else if (over_since_ == sys::kNever) {
    over_since_ = sys::now();
  }
  if (waiting_ == 0) return sys::kNever;
  const sys::Nanos due = oldest_revoke() + idle_time();
  return over_since_ != sys::kNever ? std::min(due, over_since_ + kGrace) : due;
}

sys::Nanos GrantPool::next_duty() {
  const sys::Nanos flush = next_flush();
  return std::min(std::max(urgent_waiting_ != 0 ? 0 : flush, not_before_),
                  windows_.next_unparking());
}

sys::Nanos GrantPool::tend() {
  const std::lock_guard guard(lock_);
  collect_unmapped();
  collect_deaths();
  const sys::Nanos now = sys::now();
  if (now >= not_before_ && now >= next_flush()) {
    fence_all_now();
  } else if (now >= not_before_ && urgent_waiting_ != 0) {
    fence_now([](const Grant& grant) { return grant.urgent; });
  }
  windows_.unpark(now);
  return scheduled_ = next_duty();
}

// The caller may be inside one of our own callbacks.
void GrantPool::shed(size_t bytes) {
  if (!lock_.try_lock_for(10 * sys::kMillisecond)) return;
  {
    const std::lock_guard guard(lock_, std::adopt_lock);
    if (waiting_ == 0) return;
    fence_all_now();
  }
  janitor::wake();
  cache_.get().shed(bytes);
}

}  // namespace pinwatch::cache::grants
