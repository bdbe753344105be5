// A plugin that links one copy of libibverbs and of its provider.
#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "tests/adapters/copies/verbs.h"

namespace {

std::array<uint64_t, 16> zeroes;
decltype(ibv_reg_mr)* volatile copied_at_load = nullptr;

ibv_device** list_devices() { return ibv_get_device_list(nullptr); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The test defines it. Through it a constructor offers a function that is never looked up.
extern decltype(list_devices)* offered_at_load;

void call_each_verb() {
  ibv_context* device = ibv_open_device(ibv_get_device_list(nullptr)[0]);
  ibv_pd* pd = ibv_alloc_pd(device);
  void* const buffer = zeroes.data();
  ibv_mr* region = ibv_reg_mr(pd, buffer, 8, 0);
  ibv_rereg_mr(region, 0, nullptr, nullptr, 0, 0);
  ibv_unimport_mr(region);
  ibv_dereg_mr(ibv_reg_mr_iova(pd, buffer, 8, 0, 0));
  ibv_dereg_mr(ibv_reg_mr_iova2(pd, buffer, 8, 0, 0));
  ibv_dereg_mr(register_extended(pd, buffer));
  ibv_dereg_mr(register_buffer(pd, nullptr, buffer, 8, 0));
  ibv_dereg_mr(register_dmabuf(pd, 0, 8, 0, -1, 0));
  mlx5dv_devx_umem_dereg(mlx5dv_devx_umem_reg(device, buffer, 8, 0));
  mlx5dv_devx_umem_dereg(mlx5dv_devx_umem_reg_ex(device, buffer));
  mlx5dv_init_obj(buffer, 0);
  mlx5dv_use_a_region(pd);
  ibv_cq* completions = ibv_create_cq(device, 1, nullptr, nullptr, 0);
  ibv_resize_cq(completions, 2);
  ibv_srq_init_attr shared_shape{};
  ibv_destroy_srq(ibv_create_srq(pd, &shared_shape));
  ibv_qp_init_attr shape{};
  ibv_qp* pair = ibv_create_qp(pd, &shape);
  ibv_modify_qp(pair, nullptr, 0);
  ibv_qp_to_qp_ex(pair);
  ibv_destroy_qp(pair);
  ibv_destroy_cq(completions);
  ibv_unimport_pd(ibv_alloc_pd(device));
  ibv_dealloc_pd(pd);
  ibv_close_device(device);
}

// Each of these ends in a jump, so the verb returns to the test.
ibv_device** list() { return ibv_get_device_list(nullptr); }
ibv_context* open_device(ibv_device* device) { return ibv_open_device(device); }
ibv_pd* make_domain(ibv_context* device) { return ibv_alloc_pd(device); }
ibv_mr* reg(ibv_pd* pd, void* page, int access) { return ibv_reg_mr(pd, page, 8, access); }
int dereg(ibv_mr* region) { return ibv_dereg_mr(region); }
void unimport(ibv_mr* region) { ibv_unimport_mr(region); }
int end_domain(ibv_pd* pd) { return ibv_dealloc_pd(pd); }

void* destroyer_of_pairs() { return reinterpret_cast<void*>(ibv_destroy_qp); }
decltype(ibv_reg_mr)* pointer_from_load() { return copied_at_load; }

void look_behind(const char* name, const char* version, void** found) {
  *found = version != nullptr ? dlvsym(RTLD_NEXT, name, version) : dlsym(RTLD_NEXT, name);
}

}  // extern "C"
#pragma GCC visibility pop

[[gnu::constructor]] static void load() {
  offered_at_load = list_devices;
  copied_at_load = ibv_reg_mr;
  if (getenv("USE_VERBS_AT_LOAD") == nullptr) return;
  ibv_pd* pd = ibv_alloc_pd(ibv_open_device(list_devices()[0]));
  ibv_dereg_mr(ibv_reg_mr(pd, zeroes.data(), 8, IBV_ACCESS_LOCAL_WRITE));
}
