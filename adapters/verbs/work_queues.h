// The work requests that are outstanding on each queue, while a tool listens.
//
// A queue pair is followed only if we saw it made, and its completion queues too. Otherwise its
// completions could bypass us, and its requests would seem to stay in flight.
#pragma once

#include <infiniband/verbs.h>

#include "adapters/sanitizer/transfers.h"
#include "base/containers/interval_tree.h"

namespace pinwatch::preload::work_queues {

struct WorkQueue : sanitizer::Queue {
  size_t capacity = 0;  // in transfers; a longer queue has had completions that we did not see
};

// A shared receive queue, or a completion queue, whose record has no requests.
struct SharedQueue : WorkQueue, IntervalNode<SharedQueue> {
  const ibv_context* device = nullptr;
  bool has_unfollowed_pair = false;
};

struct Pair : IntervalNode<Pair> {
  const ibv_context* device = nullptr;
  WorkQueue sends;
  WorkQueue receives;
  const ibv_srq* shared = nullptr;
  std::array<const ibv_cq*, 2> completions{};
  bool signals_all = false;
  bool has_failed = false;  // the device no longer touches its buffers

  // Between ibv_wr_start and ibv_wr_complete.
  uint64_t first_of_batch = 0;
  sanitizer::Request latest;
};

// After the call that made the queue.
void add_shared(const void* queue, const ibv_context* device, const ibv_srq_attr& shape = {});
void add(const ibv_qp* pair, const ibv_qp_cap& shape, bool signals_all);

// Before the call that destroys it.
void forget_shared(const void* queue);
void forget(const ibv_qp& pair);
void forget_all_of(const ibv_context& device);

// For a completion queue that the program reads itself, and so for all of its pairs.
void stop_following(const ibv_cq* completions);

// It names a pair that is connected and not followed, which a vendor's own call may have made.
void note_state(const ibv_qp& pair, ibv_qp_state state);

// These need the sanitizer's lock. They give null for what is not followed, or has failed.
Pair* find(const ibv_qp& pair);
SharedQueue* find_shared(const void* queue);
bool can_be_received(sanitizer::Transfer& of_shared_queue);

// It reads wr_id, status, qp_num and, after a success, opcode.
void complete(const ibv_context& device, std::span<const ibv_wc> completions);

}  // namespace pinwatch::preload::work_queues
