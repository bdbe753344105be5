// The work requests that bind and invalidate windows, from their making to their completion.
//
// A send queue completes in order, so the one signalled request at the end of a chain confirms all
// that was posted before it.
#include <cerrno>

#include "grants/pool.h"

namespace pinwatch::grants {
namespace {

// A wr_id is the tag, the chain's number, and a bit for the signalled request.
constexpr unsigned kTagShift = 48;
constexpr uint64_t kChainNumbers = uint64_t{1} << (kTagShift - 1);

bool has_request(const Grant& grant) { return grant.request.wr_id != 0; }
bool is_bind(const Grant& grant) {
  return has_request(grant) && grant.request.opcode == IBV_WR_BIND_MW;
}

// Soft-RoCE passes on the kernel's flag, whose value libibverbs has for a good checksum. That comes
// only on queue pairs that can have no window.
bool carries_invalidation(const ibv_wc& completion) {
  return completion.opcode == IBV_WC_RECV && (completion.wc_flags & IBV_WC_WITH_IMM) == 0 &&
         (completion.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)) != 0;
}

}  // namespace

// The address of a queue pair that was destroyed may have gone to another.
Queue* GrantPool::queue_of(ibv_qp* pair) const {
  return queues_.find(address_of(pair), [&](const Queue& queue) {
    return pair == nullptr || queue.number == pair->qp_num;
  });
}

bool GrantPool::has_failed(ibv_qp* pair) const {
  const Queue* queue = queue_of(pair);
  return (pair != nullptr && pair->state == IBV_QPS_ERR) || (queue != nullptr && queue->failed);
}

Chain* GrantPool::open_chain(Queue& queue) {
  last_chain_ = (last_chain_ + 1) % kChainNumbers;
  Chain* chain = chains_.add(last_chain_, arena_);
  if (chain != nullptr) chain->queue = &queue;
  return chain;
}

Chain* GrantPool::chain_of(uint64_t wr_id) const { return chains_.find(wr_id / 2 % kChainNumbers); }

// Returns how many grants the chain will fence. Those that need no request do not count to `most`.
size_t GrantPool::add_invalidations(Chain& chain, size_t most) {
  size_t added = 0;
  for (Grant* next = chain.queue->waiting.first(); next != nullptr && most != 0;) {
    Grant& grant = *std::exchange(next, GrantList::next(*next));
    if (grant.window == nullptr || grant.key_state == Key::kUnknown) continue;
    revoked_.take(grant, chain.grants);
    grant.chain = &chain;
    ++added;
    grant.request = {};
    if (grant.key_state != Key::kLive) continue;
    grant.request.wr_id = 1;
    grant.request.opcode = IBV_WR_LOCAL_INV;
    grant.request.invalidate_rkey = grant.rkey;
    --most;
  }
  return added;
}

// On failure the grant is in no chain, and the device knows nothing of it.
int GrantPool::bind(Grant& grant, pinwatch_chain& requests) {
  Chain* chain = open_chain(*grant.queue);
  if (chain == nullptr) return -ENOMEM;
  if (revoked_.wants_a_flush()) add_invalidations(*chain, setup_.options.max_requests - 1);
  grant.chain = chain;
  chain->grants.append(grant);
  grant.request = {};
  grant.request.wr_id = 1;
  grant.request.opcode = IBV_WR_BIND_MW;
  grant.request.bind_mw = {grant.window->handle,
                           grant.window->key,
                           {static_cast<ibv_mr*>(grant.lease.region->handle), grant.bytes.start,
                            grant.bytes.size(), grant.access}};
  const int error = link_requests(*chain, requests);
  if (error == 0) grant.rkey = grant.window->key;
  return error;
}

// Links the requests. Those of type 1 windows can only be posted one by one, which we do.
int GrantPool::link_requests(Chain& chain, pinwatch_chain& requests) {
  pinwatch_chain linked{};
  chain.grants.for_each([&](Grant& grant) {
    if (!has_request(grant)) return;
    const uint64_t number = Index<Chain>::number_of(chain);
    grant.request.wr_id = setup_.options.wr_id_tag << kTagShift | number << 1;
    (linked.last != nullptr ? linked.last->next : linked.first) = &grant.request;
    linked.last = &grant.request;
    ++linked.count;
  });
  if (linked.last == nullptr) return -ENODATA;
  linked.last->wr_id |= 1;
  linked.last->send_flags = IBV_SEND_SIGNALED;
  if (setup_.options.method == PINWATCH_METHOD_WINDOW_2) {
    requests = linked;
    return 0;
  }
  for (Grant* grant = chain.grants.first(); grant != nullptr; grant = GrantList::next(*grant)) {
    if (const int error = has_request(*grant) ? post_on_type_1(*grant) : 0) {
      take_back(chain, grant->request);
      return error;
    }
  }
  requests = {nullptr, nullptr, linked.count};
  return 0;
}

int GrantPool::post_on_type_1(Grant& grant) const {
  Window& window = *grant.window;
  ibv_mw_bind bind{grant.request.wr_id,
                   grant.request.send_flags,
                   {static_cast<ibv_mr*>(grant.lease.region->handle), grant.bytes.start, 0, 0}};
  if (is_bind(grant)) bind.bind_info = grant.request.bind_mw.bind_info;
  const int error = as_error(setup_.backend.bind_window_1(setup_.backend.context, grant.queue->pair,
                                                          window.handle, &bind));
  window.key = window.handle->rkey;
  if (!is_bind(grant)) ++window.binds;
  return error;
}

// Confirms the revoked grants whose keys are gone, and moves the other revoked ones to their queue.
int GrantPool::end_chain(Chain& chain) {
  GrantList invalid;
  while (Grant* grant = chain.grants.take_first()) {
    grant->chain = nullptr;
    if (!grant->revoked()) continue;
    if (grant->key_state == Key::kInvalid) {
      invalid.append(*grant);
    } else {
      revoked_.make_wait(*grant);
    }
  }
  chains_.erase(chain);
  return confirm(invalid);
}

// What was posted before the refused request has no signalled one behind it now.
void GrantPool::take_back(Chain& chain, const ibv_send_wr& first_refused) {
  bool posted = true;
  chain.grants.for_each([&](Grant& grant) {
    posted = posted && &grant.request != &first_refused;
    if (is_bind(grant)) {
      grant.key_state = Key::kInvalid;
      grant.window->key = grant.window->handle->rkey;
      if (grant.rkey != 0) mark_revoked(grant, PINWATCH_END_FAILED);
    } else if (posted && has_request(grant)) {
      grant.key_state = Key::kInvalidating;
    }
  });
  ++counts_.failures;
  end_chain(chain);
}

// After one failure a queue pair carries out nothing more, so none of its chains matters. One that
// another thread is about to post still refers to its window, and ends with its own completion.
void GrantPool::fail(Queue& queue) {
  if (std::exchange(queue.failed, true)) return;
  ++counts_.failures;
  by_id_.for_each([&](Grant& grant) {
    if (grant.queue == &queue && !grant.is_sink) revoke_urgently(grant, PINWATCH_END_FAILED);
  });
}

int GrantPool::begin_fence(ibv_qp* pair, uint64_t id, pinwatch_chain& requests) {
  const CallLock lock(*this);
  if (has_failed(pair)) return -ENOTCONN;
  Queue* queue = queue_of(pair);
  if (id != PINWATCH_ALL_GRANTS) {
    Grant* grant = nullptr;
    if (const int error = find_grant(id, grant); error != 0 || grant == nullptr) return error;
    if (grant->queue != queue) return -EINVAL;
    if (!grant->revoked()) return -EBUSY;
    if (grant->chain != nullptr) return is_bind(*grant) ? -EAGAIN : 0;
    queue->waiting.remove(*grant);
    queue->waiting.prepend(*grant);
  }
  if (queue == nullptr) return 0;
  Chain* chain = open_chain(*queue);
  if (chain == nullptr) return -ENOMEM;
  const size_t grants = add_invalidations(*chain, setup_.options.max_requests);
  const int error = link_requests(*chain, requests);
  if (error != -ENODATA) return error != 0 ? error : static_cast<int>(grants);
  return end_chain(*chain);
}

int GrantPool::completed(const ibv_wc& completion) {
  const bool succeeded = completion.status == IBV_WC_SUCCESS;
  if (completion.wr_id >> kTagShift != setup_.options.wr_id_tag) {
    if (succeeded && carries_invalidation(completion)) {
      peer_invalidated(completion.invalidated_rkey, completion.qp_num);
    }
    return 0;
  }
  const CallLock lock(*this);
  Chain* chain = chain_of(completion.wr_id);
  if (chain == nullptr) return succeeded ? 1 : -EIO;
  if (!succeeded) fail(*chain->queue);
  // The caller's ibv_post_send may still be reading the requests that follow a failed one.
  if ((completion.wr_id & 1) == 0) return succeeded ? 1 : -EIO;
  chain->grants.for_each([&](Grant& grant) {
    if (!succeeded) {
      grant.key_state = Key::kUnknown;
    } else if (!is_bind(grant)) {
      grant.key_state = Key::kInvalid;
    } else if (grant.method == PINWATCH_METHOD_WINDOW_2) {
      grant.window->handle->rkey = grant.rkey;  // the next bind names the window by it
    }
  });
  end_chain(*chain);
  return succeeded ? 1 : -EIO;
}

int GrantPool::refused(const ibv_send_wr& request) {
  const CallLock lock(*this);
  if (request.wr_id >> kTagShift != setup_.options.wr_id_tag) return 0;
  if (Chain* chain = chain_of(request.wr_id)) take_back(*chain, request);
  return 1;
}

int GrantPool::forget(ibv_qp* pair) {
  const CallLock lock(*this);
  Queue* queue = queue_of(pair);
  if (queue == nullptr) return 0;
  queue->failed = true;  // which also keeps the record
  by_id_.for_each([&](Grant& grant) {
    if (grant.queue != queue) return;
    revoke_urgently(grant, PINWATCH_END_FAILED);
    if (grant.chain != nullptr) grant.key_state = Key::kUnknown;
  });
  while (Chain* chain = chains_.find_if([&](const Chain& other) { return other.queue == queue; })) {
    end_chain(*chain);
  }
  const int error = fence_now([&](const Grant& grant) { return grant.queue == queue; });
  if (queue->grants == 0) queues_.erase(*queue);
  return error;
}

}  // namespace pinwatch::grants
