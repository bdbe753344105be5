// Revoking, the fence that needs no queue pair.
#include <cerrno>

#include "grants/pool.h"
#include "runtime/fork_pins.h"

namespace pinwatch::grants {

// Does nothing to one that is revoked already.
void GrantPool::mark_revoked(Grant& grant, pinwatch_end end) {
  if (grant.revoked()) return;
  grant.end = end;
  cache::withdraw_promise(grant.lease);
  grant.revoked_at = sys::now();
  grant.spent = grant.window != nullptr && windows_.is_spent(*grant.window);
  revoked_.add(grant);
  --counts_.active;
  ++counts_.revokes;
  count_holders(*grant.pin, -1, 1);
  if (grant.chain == nullptr) revoked_.make_wait(grant);
}

void GrantPool::revoke_urgently(Grant& grant, pinwatch_end end) {
  mark_revoked(grant, end);
  revoked_.mark_urgent(grant);
}

void GrantPool::collect_unmapped() {
  unmapped_.drain([&](Grant& grant) {
    grant.in_stack.store(false);
    revoke_urgently(grant, PINWATCH_END_UNMAPPED);
  });
}

// A READ into a local sink cannot be stopped, so the owner lasts until the caller has revoked that.
void GrantPool::end(Owner& owner) {
  owners_.mark_gone(owner);
  by_id_.for_each([&](Grant& grant) {
    if (grant.holder == &owner && grant.method != PINWATCH_METHOD_LOCAL) {
      revoke_urgently(grant, PINWATCH_END_OWNER);
    }
  });
  if (owners_.retire_if_done(owner)) queue_event(owner);
}

int GrantPool::end_owner(uint64_t name) {
  const CallLock lock(*this);
  Owner* owner = owners_.find_living(name);
  if (owner != nullptr) end(*owner);
  return owner != nullptr ? 0 : -ESRCH;
}

// Leaves the batch empty. Those that could not be fenced wait again.
int GrantPool::invalidate_keys(GrantList& batch) {
  int error = 0;
  bool deregistered = false;
  const auto give_up = [&](Grant& grant) {
    batch.remove(grant);
    revoked_.make_wait(grant);
  };
  batch.for_each([&](Grant& grant) {
    if (grant.method == PINWATCH_METHOD_REGISTRATION) {
      pins_.renumber(*grant.pin, 0);  // the region's address is about to be free for another
      pinwatch_release(&grant.lease);
      deregistered = true;
    } else if (grant.window != nullptr && grant.key_state != Key::kInvalid) {
      cache_.quarantine().add(grant.rkey);
      if (const int failure = windows_.close(*grant.window)) {
        error = failure;
        return give_up(grant);
      }
      grant.window = nullptr;
      grant.key_state = Key::kInvalid;
    }
  });
  // pinwatch_release returns no error. The cache keeps what it failed to deregister, and tries it
  // again here.
  if (const int failure = deregistered ? cache_.retry_deregistrations() : 0) {
    error = failure;
    batch.for_each([&](Grant& grant) {
      if (grant.method == PINWATCH_METHOD_REGISTRATION) give_up(grant);
    });
  }
  if (error != 0) revoked_.note_failure();
  const int failure = confirm(batch);
  return error != 0 ? error : failure;
}

// The last step of every fence. Only now are the pages unpinned and the windows used again.
int GrantPool::confirm(GrantList& batch) {
  bool has_windows = false;
  bool has_keys = false;
  batch.for_each([&](const Grant& grant) {
    has_keys |= grant.method != PINWATCH_METHOD_LOCAL;
    has_windows |= is_window(grant.method);
  });
  const pinwatch_window_backend& backend = setup_.backend;
  const int error = has_windows && backend.sync != nullptr ? backend.sync(backend.context) : 0;
  if (error != 0) revoked_.note_failure();
  if (error == 0 && has_keys) ++counts_.fences;
  while (Grant* grant = batch.take_first()) {
    if (error != 0) {
      revoked_.make_wait(*grant);
      continue;
    }
    if (is_window(grant->method)) cache_.quarantine().add(grant->rkey);
    destroy_grant(*grant);
  }
  return as_error(error);
}

// -EINPROGRESS if all went well, but some that it accepts are in a chain.
int GrantPool::fence_now(FunctionRef<bool(const Grant&)> accept) {
  GrantList batch;
  bool in_chain = false;
  revoked_.all().for_each([&](Grant& grant) {
    if (!accept(grant)) return;
    in_chain |= !grant.is_waiting;
    if (grant.is_waiting) revoked_.take(grant, batch);
  });
  const int error = invalidate_keys(batch);
  return error == 0 && in_chain ? -EINPROGRESS : error;
}

int GrantPool::fence_all_now() {
  return fence_now([](const Grant&) { return true; });
}

int GrantPool::fence_one_now(Grant& grant) {
  if (!grant.is_waiting) return -EINPROGRESS;
  GrantList batch;
  revoked_.take(grant, batch);
  return invalidate_keys(batch);
}

// Takes the lock for each attempt.
int GrantPool::retry_until_timeout(FunctionRef<int()> attempt) {
  const pinwatch_pool_options& options = setup_.options;
  notifier::wait_for_events();
  int error = 0;
  sys::poll_until(options.patience_ms * sys::kMillisecond, [&] {
    if (error != 0 && options.progress != nullptr) options.progress(options.progress_argument);
    const CallLock lock(*this);
    return (error = attempt()) != -EINPROGRESS;
  });
  return error == -EINPROGRESS ? -ETIMEDOUT : error;
}

int GrantPool::revoke(uint64_t id) {
  const CallLock lock(*this);
  Grant* grant = nullptr;
  if (const int error = find_grant(id, grant)) return error;
  if (grant == nullptr || grant->revoked()) return -EALREADY;
  mark_revoked(*grant, PINWATCH_END_REVOKED);
  if (grant->is_sink) {
    revoked_.mark_urgent(*grant);
    return fence_one_now(*grant);
  }
  // No chain can fence a grant that has no window, so this is the time to do it.
  if (grant->method == PINWATCH_METHOD_REGISTRATION && revoked_.is_over_a_threshold()) {
    fence_now([](const Grant& other) { return !is_window(other.method); });
  }
  return 0;
}

int GrantPool::peer_invalidated(uint32_t rkey, std::optional<uint32_t> pair_number) {
  const CallLock lock(*this);
  Grant* grant = by_key_.find(rkey);
  if (grant == nullptr ||
      (pair_number && (grant->queue->pair == nullptr || *pair_number != grant->queue->number))) {
    return -ENOENT;
  }
  mark_revoked(*grant, PINWATCH_END_PEER);
  if (grant->method != PINWATCH_METHOD_WINDOW_2 || grant->key_state == Key::kUnknown) return 0;
  // A posted invalidation still names the window, so that is not free for another grant yet.
  if (grant->key_state == Key::kLive) grant->key_state = Key::kInvalid;
  // If each fence costs a sync, this grant waits to share one with others.
  if (grant->key_state == Key::kInvalid && setup_.backend.sync == nullptr) fence_one_now(*grant);
  return 0;
}

int GrantPool::fence(uint64_t id) {
  sys::Nanos began = sys::kNever;
  return retry_until_timeout([&] {
    if (id == PINWATCH_ALL_GRANTS) {
      began = std::min(began, sys::now());  // after the lock has collected the unmapped grants
      return fence_now([&](const Grant& grant) { return grant.revoked_at <= began; });
    }
    Grant* grant = nullptr;
    if (const int error = find_grant(id, grant); error != 0 || grant == nullptr) return error;
    return grant->revoked() ? fence_one_now(*grant) : -EBUSY;
  });
}

int GrantPool::close() {
  const int error = retry_until_timeout([&] {
    const int failure = counts_.active != 0 ? -EBUSY : fence_all_now();
    return failure != 0 ? failure : windows_.close_all();
  });
  if (error != 0) return error;
  worker::remove(*this);
  owners_.close_descriptors();
  --cache_.pools;
  return 0;
}

sys::Nanos GrantPool::next_run() {
  return std::min({revoked_.next_flush(), revoked_.next_urgent_fence(), windows_.next_unparking(),
                   owners_.next_look()});
}

sys::Nanos GrantPool::run() {
  const std::lock_guard guard(lock_);
  collect_unmapped();
  owners_.for_each_that_exited([&](Owner& owner) { end(owner); });
  const sys::Nanos now = sys::now();
  // A revoked grant keeps its pages pinned, and they may be malloc's again.
  if (now >= revoked_.next_flush() || fork_pins::is_forking()) {
    fence_all_now();
  } else if (now >= revoked_.next_urgent_fence()) {
    fence_now([](const Grant& grant) { return grant.urgent; });
  }
  windows_.unpark(now);
  return scheduled_ = next_run();
}

// There is a timeout, because the caller may be inside a callback that runs under this lock.
void GrantPool::evict_idle(size_t bytes, bool on_gpu) {
  if (on_gpu || !lock_.try_lock_for(10 * sys::kMillisecond)) return;
  {
    const std::lock_guard guard(lock_, std::adopt_lock);
    if (!revoked_.any_waiting()) return;
    fence_all_now();
  }
  worker::wake();
  cache_.evict_idle(bytes, false);
}

}  // namespace pinwatch::grants
