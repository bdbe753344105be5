// A libibverbs.so.1 for machines with no RDMA device. Its registrations and queues pin real pages,
// as io_uring fixed buffers, so the kernel holds them to RLIMIT_MEMLOCK. All else is simulated.
// strict_windows.h has its transfers and windows.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <mutex>
#include <string>

#pragma GCC visibility push(default)
namespace pinwatch::test::pinning_verbs {

ibv_context* open_device();
// The program makes this call itself, so that it goes through the preload.
[[gnu::always_inline]] inline ibv_pd* open_domain() { return ibv_alloc_pd(open_device()); }

// The bytes that the device finds through a key.
std::string read(const void* address, size_t length, uint32_t key);
void write(void* address, std::string_view bytes, uint32_t key);
bool is_registered(uint32_t key);
// Whether the key follows the page tables, which have a hole at these bytes.
bool faults(void* address, size_t length, uint32_t key);

// Which registrations follow the page tables. With kOnlyClaimed none does, although the device says
// that it has ODP.
enum class Paging : uint8_t { kOnlyClaimed, kNone, kForOdp, kForAll };
extern std::atomic<Paging> paging;
// Whether the key that was freed last is the next to be given, as on mlx5.
extern std::atomic<bool> reuses_keys;

struct Counts {
  size_t registrations = 0;
  size_t registered_bytes = 0;
  size_t paged_registrations = 0;
  size_t dmabuf_registrations = 0;  // they are not among the others
};
Counts counts();

// ibv_dereg_mr takes it first, as a provider takes its own.
std::mutex& mutex_of_deregistration();

// Whether ibv_rereg_mr works. Soft-RoCE has none.
void allow_reregistration(bool allowed);

// Sets max_mr. Further registrations fail with EAGAIN, as on mlx5.
void limit_keys(int most);

// From now on the device reaches the memory of the fake CUDA driver, which must be loaded.
void use_gpu();
void allow_dmabufs(bool allowed);

// Newer calls of libibverbs, and those of libmlx5, with the layouts of their structs.
struct RegionAttributes {
  size_t length;
  int access;
  uint64_t mask;  // 1: iova, 2: address, 4: descriptor
  uint64_t iova;
  void* address;
};
struct UserMemory {
  uint32_t id;
};
struct UserMemoryRequest {
  void* address;
  size_t length;
  uint32_t access;
  uint64_t page_sizes;
  uint64_t mask;
};
struct DirectQueues {
  ibv_qp* pair;
  void* layout_of_pair;
  ibv_cq* completions;
};
ibv_mr* register_extended(ibv_pd* pd, RegionAttributes* attributes) asm("ibv_reg_mr_ex");
ibv_mr* register_buffer(ibv_pd* pd, void* buffer, void* address, size_t length,
                        int access) asm("ibv_reg_buf_mr");
ibv_mr* register_dmabuf(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int descriptor,
                        int access) asm("ibv_reg_dmabuf_mr");
extern "C" {
UserMemory* mlx5dv_devx_umem_reg(ibv_context* context, void* address, size_t length,
                                 uint32_t access);
UserMemory* mlx5dv_devx_umem_reg_ex(ibv_context* context, UserMemoryRequest* request);
int mlx5dv_devx_umem_dereg(UserMemory* memory);
int mlx5dv_init_obj(DirectQueues* queues, uint64_t has);
}

}  // namespace pinwatch::test::pinning_verbs
#pragma GCC visibility pop
