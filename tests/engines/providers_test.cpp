// The libfabric backend over simulated providers, since no machine here has efa or cxi.
#include <dlfcn.h>

#include "tests/engines/rig.h"
#include "tests/engines/simulated_fabric.h"
#include "tests/support/fabric_domain.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

using enum SimulatedFabric::Provider;

struct Simulated : SimulatedFabric {
  using SimulatedFabric::SimulatedFabric;

  int add() { return pinwatch_add_domain_libfabric(rig, &domain, info, &endpoint); }
  Held hold(uint32_t rights, size_t page = 0) const {
    return {rig, pages.at(page), kPage, kAll, 0, rights};
  }
  uint64_t key_for(uint32_t rights, size_t page = 0) const {
    const Held held = hold(rights, page);
    EXPECT_EQ(held.status, 0);
    return held.status == 0 ? held.lease.first.keys[0].rkey : 0;
  }

  const Pages pages{8};
  Rig rig{0};
};

// A domain of the real verbs provider gives libfabric a cache, as one of cxi would. This test
// comes first, because the others attach our monitor for the rest of the process.
TEST(SimulatedProviders, CxiIsRefusedWhileItsCacheCanMissAnUnmap) {
  const auto expect = [](int result, auto before_domain, auto after_domain) {
    in_child([&] {
      before_domain();
      const FabricDomain with_cache;
      ASSERT_TRUE(with_cache.is_open());
      Simulated cxi(kCxi);
      after_domain(cxi);
      EXPECT_EQ(cxi.add(), result);
    });
  };
  const auto nothing = [](auto&...) {};
  expect(-EBUSY, nothing, nothing);
  expect(
      -EBUSY, [] { setenv("FI_MR_CACHE_MONITOR", "memhooks", 1); }, nothing);
  expect(0, pinwatch_attach_libfabric, nothing);
  expect(0, nothing, [](Simulated&) { setenv("FI_MR_CACHE_MONITOR", "kdreg2", 1); });
  expect(
      0, [] { setenv("FI_MR_CACHE_MAX_COUNT", "0", 1); }, nothing);
  expect(-EBUSY, pinwatch_attach_libfabric, [](Simulated& cxi) {
    cxi.domain.ops = static_cast<fi_ops_domain*>(dlsym(dlopen(CXI_PLUGIN, RTLD_NOW), "calls"));
  });
}

TEST(SimulatedProviders, EachRegistersAndEndsAKeyByTheFenceAfterItsUnmap) {
  for (const auto provider : {kPlain, kVerbs, kOlderEfa, kEfa, kEfaDirect, kCxi}) {
    SCOPED_TRACE(static_cast<int>(provider));
    Simulated fabric(provider);
    ASSERT_EQ(fabric.add(), 0);
    for (const size_t page : {0U, 2U, 4U}) {
      const uint64_t key = fabric.key_for(PINWATCH_REMOTE_WRITE, page);
      EXPECT_NE(fabric.rights_of_a_peer(key) & FI_REMOTE_WRITE, 0U);
      munmap(fabric.pages.at(page), kPage);
      EXPECT_EQ(pinwatch_fence(fabric.rig), 0);
      EXPECT_EQ(fabric.rights_of_a_peer(key), 0U);
      map_again(fabric.pages.at(page), kPage);
    }
    EXPECT_LE(fabric.refusals, 1) << "efa logs each refusal";
  }
}

TEST(SimulatedProviders, OnEfaAPeerUsesAddresses) {
  Simulated efa(kEfa);
  ASSERT_EQ(efa.add(), 0);
  const Held held = efa.hold(PINWATCH_REMOTE_READ);
  ASSERT_EQ(held.status, 0);
  const pinwatch_key& key = held.lease.first.keys[0];
  EXPECT_TRUE(key.base == 0 && key.descriptor == &efa);
  EXPECT_EQ(static_cast<fid_mr*>(key.handle)->key, key.rkey);
  EXPECT_EQ(efa.access, FI_SEND | FI_WRITE | FI_REMOTE_READ);
  EXPECT_EQ(efa.steps, "r");
}

TEST(SimulatedProviders, EfaDirectGetsAllTheLocalRightsThatItsCardHas) {
  for (const uint64_t card : std::initializer_list<uint64_t>{0, FI_READ, FI_READ | FI_WRITE}) {
    Simulated efa(kEfaDirect);
    efa.card_can = card;
    ASSERT_EQ(efa.add(), 0);
    EXPECT_EQ(efa.hold(PINWATCH_REMOTE_WRITE, 0).status, (card & FI_WRITE) != 0 ? 0 : -EOPNOTSUPP);
    EXPECT_EQ(efa.hold(PINWATCH_REMOTE_READ, 2).status, card != 0 ? 0 : -EOPNOTSUPP);
    EXPECT_EQ(efa.hold(0, 4).status, 0);
    EXPECT_EQ(efa.hold(PINWATCH_LOCAL_WRITE, 6).status, 0);
    EXPECT_EQ(efa.access, FI_SEND | FI_RECV | card);
  }
}

// These providers let a peer reach a region that was asked for with local rights only.
TEST(SimulatedProviders, ALocalRegionDoesNotGetAKeyThatIsInQuarantine) {
  for (const auto provider : {kVerbs, kOlderEfa, kEfa}) {
    Simulated fabric(provider);
    ASSERT_EQ(fabric.add(), 0);
    const uint64_t old_key = fabric.key_for(PINWATCH_REMOTE_READ);
    ASSERT_EQ(pinwatch_flush(fabric.rig), 0);
    EXPECT_NE(fabric.key_for(PINWATCH_LOCAL_WRITE, 2), old_key);
  }
}

TEST(SimulatedProviders, ARegionThatAFailedCloseHasFreedIsNotClosedAgain) {
  for (const auto provider : {kVerbs, kEfa, kPlain}) {
    Simulated fabric(provider);
    ASSERT_EQ(fabric.add(), 0);
    fabric.key_for(0);
    fabric.failing = 'c';
    EXPECT_EQ(pinwatch_flush(fabric.rig), provider == kPlain ? -EIO : 0);
    fabric.failing = 0;
    EXPECT_EQ(pinwatch_flush(fabric.rig), 0);
  }
}

TEST(SimulatedProviders, OnCxiARegionIsBoundAndEnabledAndAPeerUsesOffsets) {
  Simulated cxi(kCxi);
  EXPECT_EQ(pinwatch_add_domain_libfabric(cxi.rig, &cxi.domain, cxi.info, nullptr), -EINVAL);
  ASSERT_EQ(cxi.add(), 0);
  for (const char step : {'r', 'b', 'e'}) {
    cxi.failing = step;
    EXPECT_EQ(cxi.hold(0).status, -EIO);
  }
  EXPECT_EQ(std::exchange(cxi.steps, ""), "rrbcrbec");
  cxi.failing = 0;
  const Held held(cxi.rig, cxi.pages.at() + 8, 8, kAll, 0, PINWATCH_REMOTE_WRITE);
  EXPECT_EQ(cxi.steps, "rbe");
  EXPECT_GT(held.lease.first.keys[0].rkey, SimulatedFabric::kWideKey);
  EXPECT_EQ(held.lease.first.region->rkey, 0U);
  EXPECT_EQ(held.lease.first.keys[0].base, address_of(cxi.pages.at()));
  EXPECT_EQ(cxi.access, FI_SEND | FI_WRITE | FI_RECV | FI_READ | FI_REMOTE_WRITE);
}

TEST(SimulatedProviders, CxiAlsoTakesOurKeys) {
  Simulated cxi(kCxi);
  cxi.info->domain_attr->mr_mode &= ~FI_MR_PROV_KEY;
  ASSERT_EQ(cxi.add(), 0);
  EXPECT_EQ(cxi.rights_of_a_peer(cxi.key_for(PINWATCH_REMOTE_READ)), FI_REMOTE_READ);
}

TEST(SimulatedProviders, IdleRegionsGiveWayWhenCxiRunsOutOfThem) {
  Simulated cxi(kCxi);
  cxi.most_regions = 2;
  ASSERT_EQ(cxi.add(), 0);
  for (const size_t page : {0U, 2U, 4U}) EXPECT_EQ(cxi.hold(PINWATCH_REMOTE_READ, page).status, 0);
}

TEST(SimulatedProviders, NoThreadOfOursDrivesAnEndpointThatHasNoLock) {
  Simulated cxi(kCxi);
  cxi.info->domain_attr->threading = FI_THREAD_COMPLETION;
  EXPECT_EQ(cxi.add(), -EOPNOTSUPP);
  Simulated efa(kEfa);
  efa.info->domain_attr->threading = FI_THREAD_COMPLETION;
  EXPECT_EQ(efa.add(), 0);
}

TEST(SimulatedProviders, WithManualProgressOnlyTheCallerDrivesSuchAnEndpoint) {
  Simulated cxi(kCxi);
  cxi.info->domain_attr->threading = FI_THREAD_COMPLETION;
  const Rig rig(0, 2, options_with(PINWATCH_MANUAL_PROGRESS));
  ASSERT_EQ(pinwatch_add_domain_libfabric(rig, &cxi.domain, cxi.info, &cxi.endpoint), 0);
  const uint64_t key =
      Held(rig, cxi.pages.at(), kPage, kAll, 0, PINWATCH_REMOTE_WRITE).lease.first.keys[0].rkey;
  munmap(cxi.pages.at(), kPage);
  EXPECT_TRUE(eventually([&] { return pinwatch_progress(rig) == 0 && cxi.steps == "rbec"; }));
  EXPECT_EQ(cxi.rights_of_a_peer(key), 0U);
}

TEST(SimulatedProviders, TheCallersKindOfMemoryAndDmaBufReachThem) {
  for (const auto provider : {kPlain, kVerbs, kEfa}) {
    Simulated fabric(provider);
    fabric.info->caps = FI_HMEM;
    fabric.info->fabric_attr->api_version = FI_VERSION(1, 20);
    ASSERT_EQ(fabric.add(), 0);
    pinwatch_acquire_options options = with_flags(PINWATCH_WHILE_LEASED);
    options.device = 5;
    for (const auto& [memory, interface] : {std::pair{PINWATCH_MEMORY_CUDA, 1},
                                            {PINWATCH_MEMORY_ROCM, 2},
                                            {PINWATCH_MEMORY_LEVEL_ZERO, 3},
                                            {PINWATCH_MEMORY_NEURON, 4}}) {
      options.memory = memory;
      const Lease lease(fabric.rig, fabric.pages.at(), kPage, 0, options);
      EXPECT_EQ(fabric.attributes.iface, interface);
      EXPECT_EQ(fabric.attributes.device.reserved, 5U);
      EXPECT_EQ(fabric.dmabuf.descriptor, -1);
    }
    options.flags |= PINWATCH_DMABUF;
    options.dmabuf_fd = 9;
    options.dmabuf_offset = 2 * kPage + 8;
    const Lease lease(fabric.rig, fabric.pages.at(2) + 8, 100, 0, options);
    const auto [descriptor, offset, length, base] = fabric.dmabuf;
    EXPECT_EQ(std::tuple(descriptor, offset, length, address_of(base)),
              std::tuple(9, 2 * kPage + 8, size_t{100}, address_of(fabric.pages.at())));
  }
}

TEST(SimulatedProviders, OneThatWouldTakeADmaBufForAnAddressIsNotGivenIt) {
  for (const bool is_old : {false, true}) {
    Simulated fabric(kPlain);
    fabric.info->caps = is_old ? FI_HMEM : 0;
    fabric.info->fabric_attr->api_version = FI_VERSION(1, is_old ? 19 : 20);
    ASSERT_EQ(fabric.add(), 0);
    EXPECT_EQ(Held(fabric.rig, fabric.pages.at(), 1, kAll, PINWATCH_WHILE_LEASED | PINWATCH_DMABUF)
                  .status,
              -EOPNOTSUPP);
    EXPECT_EQ(fabric.steps, "");
  }
}

TEST(SimulatedProviders, OurOwnKeysFitTheKeySizeAndAvoidThoseInUse) {
  for (const size_t key_bytes : {2U, 8U}) {
    Simulated fabric(kPlain);
    fabric.info->domain_attr->mr_key_size = key_bytes;
    fabric.keys_in_use = 3;
    pinwatch_cache* cache = nullptr;
    ASSERT_EQ(pinwatch_cache_open_libfabric(&fabric.domain, fabric.info, nullptr, nullptr, &cache),
              0);
    EXPECT_EQ(Lease(cache, fabric.pages.at(), kPage)->rkey >> (key_bytes == 2 ? 15 : 31), 1U);
    EXPECT_EQ(pinwatch_cache_close(cache), 0);
    EXPECT_EQ(fabric.steps, "rc");
  }
}

TEST(SimulatedProviders, RawKeysAndADomainForOneThreadAreRefused) {
  Simulated raw(kPlain);
  raw.info->domain_attr->mr_mode = FI_MR_RAW;
  EXPECT_EQ(raw.add(), -EOPNOTSUPP);
  Simulated efa(kEfa);
  efa.info->domain_attr->threading = FI_THREAD_DOMAIN;
  EXPECT_EQ(efa.add(), -EOPNOTSUPP);
}

}  // namespace
}  // namespace pinwatch::test
