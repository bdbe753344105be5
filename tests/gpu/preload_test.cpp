// A plain program that links libibverbs and the CUDA driver, under the preload with
// PINWATCH_GPU=cuda. Both libraries are simulated. Each test has a child process to itself.
#include "tests/gpu/fixture.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/process.h"

extern "C" int cuMemFree_v2(uint64_t address);

namespace pinwatch::test::cuda {
namespace {

using pinning_verbs::is_registered;
constexpr int kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

ibv_pd* domain = nullptr;

template <class Body>
void on_a_gpu(Body body) {
  in_child([&] {
    must(has_gpu(), "cuInit");
    use_primary_context();
    domain = pinning_verbs::open_domain();
    pinning_verbs::use_gpu();
    body();
  });
}

ibv_mr* by_address(Address address, int access = kRemote, size_t bytes = kBlock) {
  ibv_mr* const region = (ibv_reg_mr)(domain, pointer_to(address), bytes, access);
  must(region != nullptr, "ibv_reg_mr");
  return region;
}

ibv_mr* by_dmabuf(Address address, uint64_t iova) {
  const int dmabuf = get<int>("cuMemGetHandleForAddressRange", address, kBlock, 1, 0);
  ibv_mr* const region =
      pinning_verbs::register_dmabuf(domain, kPage, kPage, iova, dmabuf, kRemote);
  must(region != nullptr && close(dmabuf) == 0, "ibv_reg_dmabuf_mr");
  return region;
}

TEST(GpuPreload, CachesALocalRegistrationJustAsItWasAskedFor) {
  on_a_gpu([] {
    const Address address = allocate();
    for (uint32_t word = 1; word <= 2; ++word) {
      write_word(address, word);
      for (int use = 0; use < 3; ++use) {
        ibv_mr* const region = by_address(address, 0);
        EXPECT_EQ(pinning_verbs::read(pointer_to(address), 1, region->lkey)[0], word);
        EXPECT_EQ(ibv_dereg_mr(region), 0);
      }
      EXPECT_EQ(attribute(address, kSyncMemops), 0U);
      ASSERT_EQ(cuMemFree_v2(address), kSuccess);
      ASSERT_EQ(allocate(), address);
    }
    EXPECT_EQ(pinning_verbs::counts().registrations, 2U);
    EXPECT_EQ(pinning_verbs::counts().dmabuf_registrations, 0U);
  });
}

TEST(GpuPreload, AProbeForThePeerMemoryModuleStillFails) {
  on_a_gpu([] {
    fake_cuda::controls()->has_peer_memory = false;
    EXPECT_EQ((ibv_reg_mr)(domain, pointer_to(allocate()), kBlock, 0), nullptr);
    EXPECT_EQ(errno, EFAULT);
  });
}

TEST(GpuPreload, RevokesARemoteKeyBeforeTheCallThatFreesItsMemoryReturns) {
  for (const bool resets : {false, true}) {
    on_a_gpu([&] {
      const Address address = allocate();
      const size_t before = free_bytes();
      const std::array regions{by_address(address), by_dmabuf(address, address + kPage),
                               by_dmabuf(address, 0)};
      ASSERT_EQ(resets ? call("cuDevicePrimaryCtxReset", 0) : cuMemFree_v2(address), kSuccess);
      for (const ibv_mr* region : regions) EXPECT_FALSE(is_registered(region->rkey));
      EXPECT_EQ(free_bytes(), before + kBlock);
      for (ibv_mr* region : regions) EXPECT_EQ(ibv_dereg_mr(region), 0);
    });
  }
}

TEST(GpuPreload, RevokesNoKeyWhoseMemoryACorrectProgramMayStillUse) {
  on_a_gpu([] {
    const Address other = allocate();
    const Address plain = allocate();
    const Address pooled = allocate_from_pool();
    const Address mapped = map_blocks(1);
    const std::array regions{by_address(plain), by_dmabuf(plain, other), by_address(pooled),
                             by_address(mapped), by_dmabuf(mapped, mapped)};
    EXPECT_EQ(cuMemFree_v2(plain + 1), kInvalidValue);
    EXPECT_EQ(cuMemFree_v2(other), kSuccess) << "which is only the iova of a key";
    use_primary_context();
    run("cuDevicePrimaryCtxRelease_v2", 0);
    run("cuMemFreeAsync", pooled, 0);  // the stream may be waiting for a peer
    run("cuMemFreeAsync", plain, 0);
    run("cuMemUnmap", mapped, kBlock);  // it can be mapped again
    run("cuModuleUnload", get("cuModuleLoadData", kModule));
    for (const ibv_mr* region : regions) EXPECT_TRUE(is_registered(region->rkey));
  });
}

TEST(GpuPreload, ItsCacheGivesWayWhenTheBarIsFull) {
  on_a_gpu([] {
    fake_cuda::controls()->bar_bytes = kBlock;
    for (const bool is_dmabuf : {false, true}) {
      ibv_dereg_mr(by_address(allocate(), 0));
      EXPECT_EQ(ibv_dereg_mr(is_dmabuf ? by_dmabuf(allocate(), 0) : by_address(allocate())), 0);
    }
  });
}

}  // namespace
}  // namespace pinwatch::test::cuda
