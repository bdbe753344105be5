// Prints one line when a connection fails while the program holds a key that we have revoked.
//
// A revocation alone says nothing, since a middleware's cache deregisters only after the unmap. And
// no device names the key that it has refused. So the line needs both: a revoked key that is still
// registered, and a queue pair that an access error has ended.
//
// A peer that has gone ends a queue pair too, and that is no fault of this process. Its send queue
// then has a completion with that error. So a failed pair counts only after a protection error, an
// event, or a poll that has shown its send queue to have no error of its own.
#pragma once

#include <infiniband/verbs.h>

#include <span>

#include "base/containers/list.h"
#include "base/linux/sys.h"

namespace pinwatch::preload::failures {

struct RevokedKey {
  const ibv_mr* region = nullptr;  // null unless it is listed; under the lock
  const char* call = nullptr;
  ListLink<RevokedKey> link;
};

// Just before the key stops working. `call` has taken its memory.
void add(RevokedKey& key, const ibv_mr& region, const char* call);
void remove(RevokedKey& key);

// Only a queue pair that the program has connected, and has not ended itself, can fail.
void note_connected(ibv_qp& pair);
void forget(const ibv_qp& pair);
void forget_all_of(const ibv_context& device);

// A requester learns of the error from a completion, and a responder from that or from an event.
void note_completions(const ibv_cq& queue, std::span<const ibv_wc> completions);
void note_empty(const ibv_cq& queue);
void note_access_error(const ibv_qp& pair);

// For a responder that looks at neither. Returns when the worker thread should call it again.
sys::Nanos look();

}  // namespace pinwatch::preload::failures
