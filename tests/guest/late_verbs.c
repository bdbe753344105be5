/* Opens libibverbs itself and looks each function up in it by version, as NCCL does. It registers
 * one buffer, deregisters it and registers it again, and says whether the keys were the same. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define LOOK_UP(name, version)    \
  __typeof__(name)* name##_found; \
  *(void**)&name##_found = dlvsym(library, #name, version)

int main(void) {
  static char buffer[100];
  void* library = dlopen("libibverbs.so.1", RTLD_NOW);
  LOOK_UP(ibv_get_device_list, "IBVERBS_1.1");
  LOOK_UP(ibv_open_device, "IBVERBS_1.1");
  LOOK_UP(ibv_alloc_pd, "IBVERBS_1.1");
  LOOK_UP(ibv_reg_mr, "IBVERBS_1.1");
  LOOK_UP(ibv_reg_mr_iova2, "IBVERBS_1.8");
  LOOK_UP(ibv_dereg_mr, "IBVERBS_1.1");
  LOOK_UP(ibv_dealloc_pd, "IBVERBS_1.1");
  struct ibv_pd* domain =
      ibv_alloc_pd_found(ibv_open_device_found(ibv_get_device_list_found(NULL)[0]));
  struct ibv_mr* first = ibv_reg_mr_found(domain, buffer, sizeof(buffer), 0);
  const uint32_t first_key = first->lkey;
  if (ibv_dereg_mr_found(first) != 0) return 1;
  struct ibv_mr* second =
      ibv_reg_mr_iova2_found(domain, buffer, sizeof(buffer), (uintptr_t)buffer, 0);
  puts(first_key == second->lkey ? "one key" : "two keys");

  Dl_info oldest;
  Dl_info unversioned;
  dladdr(dlvsym(library, "ibv_reg_mr", "IBVERBS_1.0"), &oldest);
  dladdr(dlsym(library, "ibv_reg_mr"), &unversioned);
  printf("oldest in %s\nunversioned in %s\n", oldest.dli_fname, unversioned.dli_fname);
  return ibv_dereg_mr_found(second) || ibv_dealloc_pd_found(domain);
}
