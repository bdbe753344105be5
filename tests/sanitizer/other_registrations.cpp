// Registers in each way but ibv_reg_mr, with the simulated libibverbs, and unmaps the memory. Each
// way has a length of its own, in pages.
#include <cerrno>
#include <cstdint>

#include "tests/sanitizer/common.h"
#include "tests/support/pinning_verbs.h"

using namespace pinwatch::test;
using namespace pinwatch::test::pinning_verbs;

int main() {
  constexpr size_t kPage = 65536;
  constexpr int kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  ibv_pd* domain = open_domain();
  const auto unmap_under = [](ibv_mr* region, bool is_revoked) {
    need(region != nullptr && is_registered(region->rkey));
    munmap(region->addr, region->length);
    need(is_registered(region->rkey) != is_revoked && ibv_dereg_mr(region) == 0);
  };
  RegionAttributes attributes{kPage, kRemote, 2, 0, map_pages(kPage)};
  unmap_under(register_extended(domain, &attributes), true);
  unmap_under(register_buffer(domain, nullptr, map_pages(2 * kPage), 2 * kPage, kRemote), true);
  const auto iova = reinterpret_cast<uintptr_t>(map_pages(3 * kPage));
  unmap_under(register_dmabuf(domain, 0, 3 * kPage, iova, 0, kRemote), false);
  need(register_dmabuf(domain, 0, kPage, 0, -1, kRemote) == nullptr && errno == EBADF);

  UserMemoryRequest request{map_pages(5 * kPage), 5 * kPage, kRemote, 0, 0};
  char* plain = map_pages(4 * kPage);
  UserMemory* first = mlx5dv_devx_umem_reg(domain->context, plain, 4 * kPage, kRemote);
  munmap(plain, 4 * kPage);
  need(mlx5dv_devx_umem_dereg(first) == 0);
  UserMemory* second = mlx5dv_devx_umem_reg_ex(domain->context, &request);
  munmap(request.address, request.length);
  need(mlx5dv_devx_umem_dereg(second) == 0);
}
