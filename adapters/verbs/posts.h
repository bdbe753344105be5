// The calls that post and poll. They are inline, and go through a table in the device's context or,
// for the extended ones, in the queue.
#pragma once

#include <infiniband/verbs.h>

namespace pinwatch::preload {

void follow_posts_of(ibv_context& device);
void follow_posts_of(ibv_qp_ex& pair);
void follow_polls_of(ibv_context& device);
// It must have been made with IBV_WC_EX_WITH_QP_NUM.
void follow_polls_of(ibv_cq_ex& completions);

}  // namespace pinwatch::preload
