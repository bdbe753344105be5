// A plain libibverbs program. It does not link pinwatch, and runs with the preload.
#include "base/loader/loaded_object.h"
#include "base/loader/loader.h"
#include "tests/guest/device_test.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/preloaded.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Preload : public DeviceTest {
 protected:
  using Region = loopback::Owned<ibv_mr>;

  Region reg(void* address, size_t bytes, unsigned access, ibv_pd* domain = nullptr) {
    Region region(ibv_reg_mr(domain != nullptr ? domain : device->domain(), address, bytes, access),
                  ibv_dereg_mr);
    must(region != nullptr, "ibv_reg_mr");
    return region;
  }

  ibv_wc_status write(size_t page, const Region& region) {
    return device->write_as_peer(pages.at(page), region->rkey, "x");
  }

  // Freeing a protection domain waits for every revocation that is due.
  void wait_for_revocations() { ibv_dealloc_pd(ibv_alloc_pd(device->domain()->context)); }

  Pages pages{8};
};

TEST_F(Preload, ALocalRegistrationIsCachedAndKeepsItsOwnBounds) {
  const uint32_t key = reg(pages.at(), kPage, kLocal)->lkey;
  Region part = reg(pages.at() + 5, 100, 0);
  EXPECT_EQ(part->lkey, key);
  EXPECT_EQ(part->addr, pages.at() + 5);
  EXPECT_EQ(part->length, 100U);
  EXPECT_EQ(part->pd, device->domain());
  part.reset();
  // Each of the three entry points.
  Region second((ibv_reg_mr)(device->domain(), pages.at(), 1, 0), ibv_dereg_mr);
  EXPECT_EQ(second->lkey, key);
  second.reset();
  const Region third((ibv_reg_mr_iova)(device->domain(), pages.at(), 1, pages.range().start, 0),
                     ibv_dereg_mr);
  EXPECT_EQ(third->lkey, key);
  EXPECT_NE(reg(pages.at(), 1, 0)->lkey, key) << "which a live registration has";
}

TEST_F(Preload, ACachedRegistrationFollowsARemap) {
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(
        arrives(*device, pages.at(), pages.bytes(), reg(pages.at(), pages.bytes(), kLocal)->lkey));
    munmap(pages.at(), pages.bytes());
    map_again(pages.at(), pages.bytes());
  }
}

// Soft-RoCE numbers its registrations, in the upper bytes of their keys. One for windows is never
// cached.
TEST_F(Preload, AProgramThatRegistersForEachMessageReachesTheKernelOnce) {
  constexpr int kMessages = 10;
  const Pages sink(4 * kMiB / kPage);
  const Region target = reg(sink.at(), sink.bytes(), kRemote);
  const loopback::Link link(device->domain());
  const auto next_number = [&] { return reg(pages.at(), 1, IBV_ACCESS_MW_BIND)->lkey >> 8; };
  for (size_t bytes = kPage; bytes <= sink.bytes(); bytes *= 4) {
    const Pages message(bytes / kPage);
    const uint32_t before = next_number();
    for (int round = 1; round <= kMessages; ++round) {
      message.at()[bytes - 1] = static_cast<char>(round);
      const Region source = reg(message.at(), bytes, kLocal);
      ASSERT_EQ(link.far.write({message.range().start, static_cast<uint32_t>(bytes), source->lkey},
                               sink.at(), target->rkey),
                IBV_WC_SUCCESS);
      ASSERT_EQ(sink.at()[bytes - 1], round);
    }
    const uint32_t made = next_number() - before - 1;
    std::printf("%d messages of %zu KiB: %u kernel registrations\n", kMessages, bytes / kKiB, made);
    EXPECT_EQ(made, 1U);
  }
}

TEST_F(Preload, RelaxedOrderingIsCachedApart) {
  const uint32_t strict = reg(pages.at(), kPage, kLocal)->lkey;
  const uint32_t relaxed = reg(pages.at(), kPage, kLocal | IBV_ACCESS_RELAXED_ORDERING)->lkey;
  EXPECT_NE(relaxed, strict);
  EXPECT_EQ(reg(pages.at(), kPage, kLocal | IBV_ACCESS_RELAXED_ORDERING)->lkey, relaxed);
  EXPECT_EQ(reg(pages.at(), kPage, kLocal)->lkey, strict);
}

TEST_F(Preload, EachDeviceHasItsOwnCache) {
  int count = 0;
  ibv_device** devices = ibv_get_device_list(&count);
  ASSERT_EQ(count, 2);
  std::array all{loopback::Verbs({ibv_open_device(devices[0]), ibv_close_device}),
                 loopback::Verbs({ibv_open_device(devices[1]), ibv_close_device})};
  ibv_free_device_list(devices);
  for (int round = 0; round < 2; ++round) {
    for (loopback::Verbs& one : all) {
      const uint32_t key = reg(pages.at(), kPage, kLocal, one.domain())->lkey;
      const Region again = reg(pages.at(), kPage, kLocal, one.domain());
      EXPECT_EQ(again->lkey, key);
      EXPECT_TRUE(arrives(one, pages.at(), kPage, key));
    }
    map(pages.at(), kPage, kAnonymous | MAP_FIXED);
  }
}

TEST_F(Preload, AChildCachesOnADeviceOfItsOwn) {
  const uint32_t parents = reg(pages.at(), kPage, kLocal)->lkey;
  in_child([&] {
    const auto own = loopback::Verbs::open();
    const uint32_t key = reg(pages.at(), kPage, kLocal, own->domain())->lkey;
    EXPECT_EQ(reg(pages.at(), kPage, kLocal, own->domain())->lkey, key);
    EXPECT_TRUE(arrives(*own, pages.at(), kPage, key));
  });
  const Region again = reg(pages.at(), kPage, kLocal);
  EXPECT_NE(again->lkey, parents) << "the fork has ended the idle region";
  EXPECT_TRUE(arrives(*device, pages.at(), kPage, again->lkey));
}

TEST_F(Preload, AnotherIovaIsNotCached) {
  const uint32_t key = reg(pages.at(), kPage, kLocal)->lkey;
  const Region moved(ibv_reg_mr_iova2(device->domain(), pages.at(), kPage, kPage, kLocal),
                     ibv_dereg_mr);
  EXPECT_NE(moved->lkey, key);
  *pages.at() = 'x';
  EXPECT_EQ(device->send(pointer_to(kPage), 1, moved->lkey), "x");
}

TEST_F(Preload, DeregisteringRevokesARemoteKeyAtOnce) {
  const uint32_t rkey = reg(pages.at(), kPage, kRemote)->rkey;
  EXPECT_EQ(device->write_as_peer(pages.at(), rkey, "x"), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Preload, ARemoteKeyIsRevokedOnlyWhenAllOfItsMemoryIsGone) {
  Region region = reg(pages.at(), 3 * kPage, kRemote);
  munmap(pages.at(1), kPage);
  raw_munmap(pages.at(0), kPage);
  wait_for_revocations();
  EXPECT_EQ(write(2, region), IBV_WC_SUCCESS);
  EXPECT_EQ(*pages.at(2), 'x');
  munmap(pages.at(2), kPage);
  if (!has_kernel_source()) {
    // The hooks did not see the first page go.
    EXPECT_EQ(write(2, region), IBV_WC_SUCCESS);
    munmap(pages.at(0), kPage);
  }
  EXPECT_EQ(write(2, region), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(ibv_dereg_mr(region.release()), 0);
}

TEST_F(Preload, FreesAndCallsThatKeepThePagesNeverRevoke) {
  void* block = std::malloc(1000);
  const Region on_heap = reg(block, 1000, kRemote);
  void* same = std::realloc(block, 900);
  const Region mapped = reg(pages.at(), kPage, kRemote);
  EXPECT_EQ(mremap(pages.at(), kPage, 2 * kPage, 0), MAP_FAILED);
  EXPECT_EQ(mmap(pages.at(), kPage, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0), MAP_FAILED);
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  const Region in_shared = reg(shared.at(), kPage, kRemote);
  madvise(shared.at(), kPage, MADV_DONTNEED);
  wait_for_revocations();
  EXPECT_EQ(device->write_as_peer(same, on_heap->rkey, "x"), IBV_WC_SUCCESS);
  EXPECT_EQ(write(0, mapped), IBV_WC_SUCCESS);
  EXPECT_EQ(device->write_as_peer(shared.at(), in_shared->rkey, "x"), IBV_WC_SUCCESS);
  EXPECT_EQ(*shared.at(), 'x');
  std::free(same);
}

TEST_F(Preload, ARegionForWindowsIsNeitherCachedNorRevoked) {
  const Region local = reg(pages.at(), kPage, kLocal | IBV_ACCESS_MW_BIND);
  EXPECT_NE(reg(pages.at(), kPage, kLocal | IBV_ACCESS_MW_BIND)->lkey, local->lkey);
  const Region remote = reg(pages.at(), kPage, kRemote | IBV_ACCESS_MW_BIND);
  munmap(pages.at(), kPage);
  wait_for_revocations();
  EXPECT_EQ(write(0, remote), IBV_WC_SUCCESS);
}

TEST_F(Preload, ADomainIsFreedWithCachedRegionsButNotWithLiveOnes) {
  ibv_pd* domain = ibv_alloc_pd(device->domain()->context);
  const uint32_t in_first = reg(pages.at(), kPage, kLocal)->lkey;
  Region region = reg(pages.at(), kPage, kLocal, domain);
  EXPECT_NE(region->lkey, in_first);
  EXPECT_EQ(ibv_dealloc_pd(domain), EBUSY);
  region.reset();
  EXPECT_EQ(ibv_dealloc_pd(domain), 0);
}

TEST_F(Preload, ADeviceMayBeClosedWithEverythingStillRegistered) {
  const size_t pinned = status_bytes("VmPin:");
  ibv_context* context = ibv_open_device(device->domain()->context->device);
  ibv_pd* domain = ibv_alloc_pd(context);
  ASSERT_NE(ibv_reg_mr(domain, pages.at(0), kPage, kLocal), nullptr);
  ASSERT_NE(ibv_reg_mr(domain, pages.at(1), kPage, kRemote), nullptr);
  EXPECT_EQ(ibv_close_device(context), 0);
  munmap(pages.at(), pages.bytes());
  wait_for_revocations();
  EXPECT_EQ(status_bytes("VmPin:"), pinned);
}

// Soft-RoCE has no ibv_rereg_mr. tests/adapters has a device that does.
TEST_F(Preload, ReregistrationFailsAsItDoesAloneAndLeavesTheRegionUsable) {
  const Region region = reg(pages.at(), kPage, kLocal);
  EXPECT_EQ(ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kRemote),
            IBV_REREG_MR_ERR_CMD);
  EXPECT_EQ(errno, EOPNOTSUPP);
  EXPECT_TRUE(arrives(*device, pages.at(), kPage, region->lkey));
}

TEST_F(Preload, APeersWriteStillShowsInAnotherAliasOfSharedMemory) {
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  auto* const alias = static_cast<char*>(mremap(shared.at(), 0, kPage, MREMAP_MAYMOVE));
  const Region region = reg(shared.at(), kPage, kRemote);
  munmap(shared.at(), kPage);
  wait_for_revocations();
  EXPECT_EQ(device->write_as_peer(shared.at(), region->rkey, "x"), IBV_WC_SUCCESS);
  EXPECT_EQ(*alias, 'x');
  munmap(alias, kPage);
}

// libibverbs' own function stands for a vendor's own verb: the preload sees only its ioctl.
TEST_F(Preload, IdlePinsGiveWayToAVerbThatIsNotInterposed) {
  in_child([] {
    const auto own = loopback::Verbs::open();
    ASSERT_TRUE(set_memlock(8 * kMiB));
    become_a_new_user();
    const Pages idle(5 * kMiB / kPage);
    const Pages wanted(5 * kMiB / kPage);
    ibv_dereg_mr(ibv_reg_mr(own->domain(), idle.at(), idle.bytes(), kLocal));
    ASSERT_GE(status_bytes("VmPin:"), idle.bytes());
    const LoadedObject library(*object_of(&ibv_alloc_pd));
    auto* const unseen =
        reinterpret_cast<decltype(ibv_reg_mr_iova2)*>(library.definition("ibv_reg_mr_iova2"));
    EXPECT_NE(unseen(own->domain(), wanted.at(), wanted.bytes(), wanted.range().start, kLocal),
              nullptr);
  });
}

TEST_F(Preload, ErrorsAreTheLibrarysOwn) {
  munmap(pages.at(), kPage);
  EXPECT_EQ(ibv_reg_mr(device->domain(), pages.at(), kPage, kLocal), nullptr);
  EXPECT_EQ(errno, EFAULT);
  EXPECT_EQ(ibv_reg_mr(device->domain(), pages.at(1), kPage, kRemote & ~kLocal), nullptr);
  EXPECT_EQ(errno, EINVAL);
}

TEST_F(Preload, AChildDoesNotDeregisterForItsParent) {
  const Region region = reg(pages.at(), kPage, kRemote);
  in_child([&] { EXPECT_EQ(ibv_dereg_mr(region.get()), 0); });
  EXPECT_EQ(write(0, region), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace pinwatch::test
