/* For tests/host.cpp, which can open it so that no interposer comes before libibverbs. */
#include <infiniband/verbs.h>

int run(void) {
  static char buffer[100];
  struct ibv_context* device = ibv_open_device(ibv_get_device_list(NULL)[0]);
  struct ibv_pd* domain = ibv_alloc_pd(device);
  return ibv_dereg_mr(ibv_reg_mr(domain, buffer, sizeof(buffer), 0)) || ibv_dealloc_pd(domain) ||
         ibv_close_device(device);
}
