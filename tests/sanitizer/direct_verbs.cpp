// Posts by verbs, and frees the buffer with no ibv_poll_cq, as a program may that reads an mlx5
// completion queue itself. With an argument it has not asked for that queue's memory, so the free
// is a bug. The libibverbs is simulated.
#include "tests/sanitizer/common.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/strict_windows.h"

namespace verbs = pinwatch::test::pinning_verbs;

int main(int argc, char** /*argv*/) {
  pinwatch::test::strict_windows::traits.max_windows = 1;  // so that it numbers its queue pairs
  ibv_pd* const domain = verbs::open_domain();
  domain->context->ops.post_send = [](ibv_qp*, ibv_send_wr*, ibv_send_wr**) { return 0; };
  ibv_qp_init_attr shape{};
  shape.send_cq = shape.recv_cq = ibv_create_cq(domain->context, 16, nullptr, nullptr, 0);
  shape.qp_type = IBV_QPT_RC;
  shape.cap = {16, 16, 1, 1, 0};
  ibv_qp* const pair = ibv_create_qp(domain, &shape);
  verbs::DirectQueues queues{nullptr, nullptr, shape.send_cq};
  need(pair != nullptr && (argc > 1 || verbs::mlx5dv_init_obj(&queues, 2) == 0));

  char* const buffer = allocate(kSmall);
  ibv_mr* const region = ibv_reg_mr(domain, buffer, kSmall, 0);
  ibv_sge piece{reinterpret_cast<uintptr_t>(buffer), 64, region->lkey};
  ibv_send_wr request{};
  request.sg_list = &piece;
  request.num_sge = 1;
  ibv_send_wr* refused = nullptr;
  need(ibv_post_send(pair, &request, &refused) == 0 && ibv_dereg_mr(region) == 0);
  free(buffer);

  shape.qp_type = IBV_QPT_DRIVER;
  ibv_qp_attr state{};
  state.qp_state = IBV_QPS_INIT;
  ibv_qp* const of_the_vendor = ibv_create_qp(domain, &shape);
  ibv_modify_qp(of_the_vendor, &state, IBV_QP_STATE);
  state.qp_state = IBV_QPS_RTR;
  need(ibv_modify_qp(of_the_vendor, &state, IBV_QP_STATE) == 0);
}
