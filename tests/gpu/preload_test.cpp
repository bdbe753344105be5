// A plain program that links libibverbs and the CUDA driver, under the preload with
// PINWATCH_GPU=cuda. Both libraries are simulated. Each test has a child process to itself.
#include "tests/gpu/unseen.h"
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
    ASSERT_EQ(allocate(), other);
    ASSERT_EQ(allocate(), other + 2 * kBlock);
    ibv_dereg_mr(by_address(pooled, 0));
    EXPECT_EQ(cuMemFree_v2(pooled), kSuccess) << "which is another buffer by now";
    for (const ibv_mr* region : regions) EXPECT_TRUE(is_registered(region->rkey));
  });
}

TEST(GpuPreload, BlamesNoLaterCallForAFreeThatWasNotSeen) {
  on_a_gpu([] {
    const auto free_later =
        reinterpret_cast<int (*)(Address, Handle)>(dlsym(RTLD_NEXT, "cuMemFreeAsync"));
    for (const bool reuses : {false, true}) {
      const Address address = allocate_from_pool();
      const ibv_mr* const region = by_address(address);
      ASSERT_EQ(free_later(address, 0), kSuccess);
      reuses ? run("cuMemFree_v2", allocate())
             : run("cuModuleUnload", get("cuModuleLoadData", kModule));
      EXPECT_TRUE(is_registered(region->rkey));
    }
  });
}

TEST(GpuPreload, KeepsNothingOnceAFreeHasGoneUnseen) {
  on_a_gpu([] {
    ibv_mr* const earlier = by_address(allocate(), 0);
    const uint32_t key = earlier->lkey;
    ibv_dereg_mr(earlier);
    const auto free_unseen = [](Address address) { call_unseen("cuMemFree_v2", address); };
    const Address lost = allocate();
    ibv_dereg_mr(by_address(lost, 0));
    free_unseen(lost);
    EXPECT_TRUE(eventually([&] { return !is_registered(key); }));
    for (int round = 0; round < 3; ++round) {
      const Address address = allocate(free_bytes());
      ibv_dereg_mr(by_address(address, 0));
      free_unseen(address);
    }
  });
}

TEST(GpuPreload, ARegistrationHoldsNoMoreMemoryThanItWouldAlone) {
  on_a_gpu([] {
    const Address address = reserve(3 * kBlock);
    for (size_t block = 0; block < 3; ++block) {
      const Handle memory = create();
      map_at(address + block * kBlock, memory);
      run("cuMemRelease", memory);
    }
    ibv_dereg_mr(by_address(address, 0, 3 * kBlock));
    by_address(address, 0, kPage);
    const size_t before = free_bytes();
    run("cuMemUnmap", address + kBlock, 2 * kBlock);
    EXPECT_EQ(free_bytes(), before + 2 * kBlock);
  });
}

TEST(GpuPreload, ItsCacheGivesWayWhenTheBarIsFull) {
  on_a_gpu([] {
    fake_cuda::controls()->bar_bytes = kBlock;
    const auto fills_the_bar = [] { return ibv_dereg_mr(by_address(allocate(), 0)), allocate(); };
    EXPECT_EQ(ibv_dereg_mr(by_address(fills_the_bar())), 0);
    EXPECT_EQ(ibv_dereg_mr(by_dmabuf(fills_the_bar(), 0)), 0);
    pinning_verbs::RegionAttributes attributes{kBlock, 0, 2, 0, pointer_to(fills_the_bar())};
    EXPECT_NE(pinning_verbs::register_extended(domain, &attributes), nullptr);
  });
}

}  // namespace
}  // namespace pinwatch::test::cuda
