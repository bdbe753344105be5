// PINWATCH_CHECK_KEYS. The calls that post are inline, and go through a table in the device's
// context or, for ibv_wr_*, in the queue pair.
#pragma once

#include <infiniband/verbs.h>

namespace pinwatch::preload {

void check_posts_of(ibv_context& device);
void check_posts_of(ibv_qp_ex& queue);

}  // namespace pinwatch::preload
