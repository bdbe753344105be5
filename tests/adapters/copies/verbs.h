// A simulated libibverbs that is built under two names, and the libraries around it. It pins
// nothing. It records its calls, and the objects that it is given and has not made.
#pragma once

#include <infiniband/verbs.h>

#include <set>
#include <string>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

struct Record {
  std::multiset<std::string> calls;
  int strangers = 0;
  std::set<uint32_t> keys;  // those that the kernel has
};

#pragma GCC visibility push(default)
extern "C" {
Record* verbs_record();

// Only newer headers declare these, and the tests need none of their structs.
ibv_mr* register_extended(ibv_pd* pd, void* attributes) asm("ibv_reg_mr_ex");
ibv_mr* register_buffer(ibv_pd* pd, void* buffer, void* address, size_t length,
                        int access) asm("ibv_reg_buf_mr");
ibv_mr* register_dmabuf(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int descriptor,
                        int access) asm("ibv_reg_dmabuf_mr");

// Of the provider. As in mlx5, the last of them calls verbs for objects of its own.
void* mlx5dv_devx_umem_reg(ibv_context* context, void* address, size_t length, uint32_t access);
void* mlx5dv_devx_umem_reg_ex(ibv_context* context, void* request);
int mlx5dv_devx_umem_dereg(void* memory);
int mlx5dv_init_obj(void* queues, uint64_t has);
int mlx5dv_use_a_region(ibv_pd* pd);
}
#pragma GCC visibility pop
