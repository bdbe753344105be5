// Registers in each way but ibv_reg_mr, with the simulated libibverbs, and unmaps the memory. Each
// way has a length of its own, in pages. With an argument, it then registers one buffer again and
// again. With "closed" it only leaves its regions to the close of their device.
#include <cerrno>
#include <cstdint>
#include <string_view>

#include "tests/sanitizer/common.h"
#include "tests/support/pinning_verbs.h"

namespace verbs = pinwatch::test::pinning_verbs;

namespace {

constexpr size_t kPage = 65536;
constexpr int kLocal = IBV_ACCESS_LOCAL_WRITE;
constexpr int kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

void close_with_regions() {
  ibv_pd* const domain = verbs::open_domain();
  char* const pages = map_pages(4 * kPage);
  need(ibv_reg_mr(domain, pages, kPage, kRemote) != nullptr);
  need(ibv_reg_mr(domain, pages + kPage, kPage, kLocal) != nullptr);
  need(ibv_reg_mr(domain, pages + 2 * kPage, kPage, kRemote | IBV_ACCESS_MW_BIND) != nullptr);
  need(verbs::mlx5dv_devx_umem_reg(domain->context, pages + 3 * kPage, kPage, kRemote) != nullptr);
  need(ibv_close_device(domain->context) == 0);
  munmap(pages, 4 * kPage);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "closed") {
    for (int round = 0; round < 3; ++round) close_with_regions();
    return 0;
  }
  ibv_pd* domain = verbs::open_domain();
  const auto unmap_under = [](ibv_mr* region, bool is_revoked) {
    need(region != nullptr && verbs::is_registered(region->rkey));
    munmap(region->addr, region->length);
    need(verbs::is_registered(region->rkey) != is_revoked && ibv_dereg_mr(region) == 0);
  };
  verbs::RegionAttributes attributes{kPage, kRemote, 2, 0, map_pages(kPage)};
  unmap_under(verbs::register_extended(domain, &attributes), true);
  unmap_under(verbs::register_buffer(domain, nullptr, map_pages(2 * kPage), 2 * kPage, kRemote),
              true);
  const auto iova = reinterpret_cast<uintptr_t>(map_pages(3 * kPage));
  unmap_under(verbs::register_dmabuf(domain, 0, 3 * kPage, iova, 0, kRemote), false);
  need(verbs::register_dmabuf(domain, 0, kPage, 0, -1, kRemote) == nullptr && errno == EBADF);

  verbs::UserMemoryRequest request{map_pages(5 * kPage), 5 * kPage, kRemote, 0, 0};
  char* plain = map_pages(4 * kPage);
  verbs::UserMemory* first =
      verbs::mlx5dv_devx_umem_reg(domain->context, plain, 4 * kPage, kRemote);
  munmap(plain, 4 * kPage);
  need(verbs::mlx5dv_devx_umem_dereg(first) == 0);
  verbs::UserMemory* second = verbs::mlx5dv_devx_umem_reg_ex(domain->context, &request);
  munmap(request.address, request.length);
  need(verbs::mlx5dv_devx_umem_dereg(second) == 0);
  char* same = map_pages(kPage);
  for (int round = 0; argc > 1 && round < 5; ++round) {
    ibv_dereg_mr(ibv_reg_mr(domain, same, kPage, kRemote));
  }
}
