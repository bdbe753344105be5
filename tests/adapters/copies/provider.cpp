#include "tests/adapters/copies/verbs.h"

namespace {

int memory;

int* note(const char* call) {
  verbs_record()->calls.insert(call);
  return &memory;
}

}  // namespace

void* mlx5dv_devx_umem_reg(ibv_context* /*context*/, void* /*address*/, size_t /*length*/,
                           uint32_t /*access*/) {
  return note(__func__);
}

void* mlx5dv_devx_umem_reg_ex(ibv_context* /*context*/, void* /*request*/) {
  return note(__func__);
}

int mlx5dv_devx_umem_dereg(void* given) {
  verbs_record()->strangers += given != note(__func__) ? 1 : 0;
  return 0;
}

int mlx5dv_init_obj(void* /*queues*/, uint64_t /*has*/) { return *note(__func__); }

int mlx5dv_use_a_region(ibv_pd* pd) {
  return ibv_dereg_mr(ibv_reg_mr(pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE));
}
