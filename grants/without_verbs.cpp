// Grants are made of libibverbs' work requests. A build without its headers opens no pool, but
// keeps the functions, so that every program still loads.
#include <pinwatch/grants.h>

#include <cerrno>

#include "base/export.h"

#define PINWATCH_REFUSED(name, ...) \
  PINWATCH_EXPORT int name(__VA_ARGS__) { return -ELIBACC; }

// NOLINTBEGIN(readability-named-parameter)
extern "C" {

PINWATCH_EXPORT int pinwatch_pool_open(pinwatch_cache*, const pinwatch_pool_options*,
                                       pinwatch_pool** pool) {
  if (pool != nullptr) *pool = nullptr;
  return -ELIBACC;
}

PINWATCH_REFUSED(pinwatch_pool_close, pinwatch_pool*)
PINWATCH_REFUSED(pinwatch_grant, pinwatch_pool*, const pinwatch_grant_request*, pinwatch_granted*)
PINWATCH_REFUSED(pinwatch_revoke, pinwatch_pool*, uint64_t)
PINWATCH_REFUSED(pinwatch_grant_state, pinwatch_pool*, uint64_t)
PINWATCH_REFUSED(pinwatch_fence_grant, pinwatch_pool*, uint64_t)
PINWATCH_REFUSED(pinwatch_begin_fence, pinwatch_pool*, ibv_qp*, uint64_t, pinwatch_chain*)
PINWATCH_REFUSED(pinwatch_completed, pinwatch_pool*, const ibv_wc*)
PINWATCH_REFUSED(pinwatch_refused, pinwatch_pool*, const ibv_send_wr*)
PINWATCH_REFUSED(pinwatch_peer_invalidated, pinwatch_pool*, uint32_t)
PINWATCH_REFUSED(pinwatch_forget_qp, pinwatch_pool*, ibv_qp*)
PINWATCH_REFUSED(pinwatch_add_owner, pinwatch_pool*, uint64_t, int)
PINWATCH_REFUSED(pinwatch_end_owner, pinwatch_pool*, uint64_t)
PINWATCH_REFUSED(pinwatch_pool_read, pinwatch_pool*, pinwatch_pool_event*, size_t)
PINWATCH_REFUSED(pinwatch_pool_fd, const pinwatch_pool*)
PINWATCH_REFUSED(pinwatch_pool_stats, pinwatch_pool*, pinwatch_pool_counters*)

}  // extern "C"
// NOLINTEND(readability-named-parameter)
