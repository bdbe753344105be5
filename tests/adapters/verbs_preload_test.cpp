// A plain libibverbs program under the preload, on the device of pinning_verbs.h. Each test has a
// child process to itself.
#include <liburing.h>
#include <malloc.h>
#include <sys/sysinfo.h>

#include <set>

#include "base/linux/userfaultfd.h"
#include "tests/support/held_up_unmap.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/preloaded.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr unsigned kLocal = IBV_ACCESS_LOCAL_WRITE;
constexpr unsigned kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
using Region = std::unique_ptr<ibv_mr, int (*)(ibv_mr*)>;

Region reg(ibv_pd* domain, void* address, size_t bytes, unsigned access = kLocal) {
  Region region(ibv_reg_mr(domain, address, bytes, access), ibv_dereg_mr);
  must(region != nullptr, "ibv_reg_mr");
  return region;
}

class VerbsPreload : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_IO_URING(); }

  template <class Body>
  static void on_a_device(Body body) {
    in_child([&] { body(pinning_verbs::open_domain()); });
  }

  template <class Body>
  static void with_8_mib_to_lock(Body body) {
    in_child([&] {
      ASSERT_TRUE(set_memlock(8 * kMiB));
      become_a_new_user();
      body(pinning_verbs::open_domain());
    });
  }

  static constexpr uint32_t kEntriesOf4MiB = 65536;
  Pages pages{5 * kMiB / kPage};
};

TEST_F(VerbsPreload, CachedRegionsMayBeDeregisteredByAnotherThreadAndBelongToTheirDomain) {
  on_a_device([&](ibv_pd* first) {
    std::vector<ibv_pd*> domains{first};
    while (domains.size() < 12) domains.push_back(pinning_verbs::open_domain());
    std::set<const ibv_mr*> ever;
    for (int round = 0; round < 20; ++round) {
      std::vector<Region> regions;
      std::thread([&] {
        for (size_t index = 0; index < 300; ++index) {
          regions.push_back(
              reg(domains[index % domains.size()], pages.at(index / domains.size()) + index, 8));
        }
      }).join();
      for (size_t index = 0; index < regions.size(); ++index) {
        EXPECT_EQ(regions[index]->pd, domains[index % domains.size()]);
        EXPECT_EQ(regions[index]->addr, pages.at(index / domains.size()) + index);
        ever.insert(regions[index].get());
      }
    }
    EXPECT_EQ(pinning_verbs::counts().registrations, 300U);
    EXPECT_LT(ever.size(), 600U) << "the structs are not used again";
  });
}

TEST_F(VerbsPreload, NoTwoLiveRegistrationsShareAKey) {
  for (const unsigned access : {kLocal, kRemote}) {
    on_a_device([&](ibv_pd* domain) {
      setenv("PINWATCH_LINGER", "1", 1);
      const Pages shared(2, MAP_SHARED | MAP_ANONYMOUS);
      for (int round = 0; round < 3; ++round) {
        std::vector<Region> regions;
        std::set<uint32_t> keys;
        for (char* const start : {pages.at(), shared.at()}) {
          for (const size_t bytes : {2 * kPage, 2 * kPage, kPage, size_t{512}, size_t{8}}) {
            regions.push_back(reg(domain, start, bytes, access));
            EXPECT_TRUE(keys.insert(regions.back()->lkey).second);
          }
        }
      }
    });
  }
}

TEST_F(VerbsPreload, ThreadsThatRegisterOneBufferNeverHoldTheSameKey) {
  on_a_device([&](ibv_pd* domain) {
    std::mutex mutex;
    std::set<uint32_t> live;
    const auto work = [&] {
      for (int round = 0; round < 3000; ++round) {
        const Region region = reg(domain, pages.at(), kPage);
        ASSERT_TRUE((void(std::lock_guard(mutex)), live.insert(region->lkey).second));
        sched_yield();
        const std::lock_guard guard(mutex);
        live.erase(region->lkey);
      }
    };
    const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)};
  });
}

TEST_F(VerbsPreload, EachSizeOfABufferIsCachedAndPinsOnlyItsOwnPages) {
  on_a_device([&](ibv_pd* domain) {
    for (int round = 0; round < 3; ++round) {
      for (const size_t count : {2U, 8U, 1U, 4U}) reg(domain, pages.at(), count * kPage);
    }
    EXPECT_EQ(pinning_verbs::counts().registrations, 4U);
    EXPECT_EQ(pinning_verbs::counts().registered_bytes, 15 * kPage);
  });
}

TEST_F(VerbsPreload, AForkFindsNoIdleRegionAndLeavesTheProgramsOwn) {
  on_a_device([&](ibv_pd* domain) {
    const uint32_t idle = reg(domain, pages.at(), 8 * kPage)->lkey;
    const Region held = reg(domain, pages.at(1), kPage);
    ASSERT_TRUE(pinning_verbs::is_registered(idle));
    in_child([&] {
      EXPECT_FALSE(pinning_verbs::is_registered(idle));
      EXPECT_TRUE(pinning_verbs::is_registered(held->lkey));
    });
  });
}

// The handler is installed before the first registration, and so runs after those of pinwatch.
TEST_F(VerbsPreload, AnExitHandlersUnmapsRevokeKeysAndEndCachedRegions) {
  on_a_device([&](ibv_pd* first) {
    static ibv_pd* const domain = first;
    static const Pages* const own = &pages;
    static std::array<uint32_t, 2> keys;
    std::atexit([] {
      const uint32_t late = reg(domain, own->at(2), kPage, kRemote).release()->lkey;
      munmap(own->at(), 3 * kPage);
      const bool is_revoked = eventually([&] {
        return !pinning_verbs::is_registered(keys[0]) && !pinning_verbs::is_registered(keys[1]) &&
               !pinning_verbs::is_registered(late);
      });
      _exit(is_revoked ? 0 : 1);
    });
    keys = {reg(domain, pages.at(0), kPage, kRemote).release()->lkey,
            reg(domain, pages.at(1), kPage)->lkey};
    std::exit(2);
  });
}

TEST_F(VerbsPreload, AKeyIsGuardedAlthoughAnEarlierUnmapOfItsAddressIsHeldUp) {
  for (const bool goes_first : {false, true}) {
    on_a_device([&](ibv_pd* domain) {
      if (!has_kernel_source()) GTEST_SKIP() << "needs userfaultfd";
      reg(domain, pages.at(), kPage, kRemote);  // which starts the hooks
      const Pages own(1);
      HeldUpUnmap earlier(own.at(), kPage);
      const Region region = reg(domain, map_again(own.at(), kPage), kPage, kRemote);
      if (goes_first) munmap(own.at(), kPage);
      earlier.end();
      if (!goes_first) {
        sys::sleep_for(100 * sys::kMillisecond);
        EXPECT_TRUE(pinning_verbs::is_registered(region->lkey));
        munmap(own.at(), kPage);
      }
      EXPECT_TRUE(eventually([&] { return !pinning_verbs::is_registered(region->lkey); }));
    });
  }
}

TEST_F(VerbsPreload, IdleRegionsGiveWayWhenTheTableOfKeysIsFull) {
  on_a_device([&](ibv_pd* domain) {
    pinning_verbs::limit_keys(4);
    const auto fill = [&](size_t first) {
      for (size_t page = first; page < first + 8; ++page) reg(domain, pages.at(page), kPage);
    };
    fill(0);
    reg(domain, pages.at(), kPage, kRemote);
    fill(8);
    pinning_verbs::RegionAttributes attributes{kPage, 0, 2, 0, pages.at()};
    EXPECT_NE(pinning_verbs::register_extended(domain, &attributes), nullptr);
  });
}

TEST_F(VerbsPreload, ItsCacheLeavesMostOfTheCardsKeysToOtherRanks) {
  on_a_device([&](ibv_pd* domain) {
    pinning_verbs::limit_keys(512);
    std::vector<uint32_t> keys;
    for (size_t page = 0; page < 400; ++page) {
      keys.push_back(reg(domain, pages.at() + page * kPage % pages.bytes(), 1)->lkey);
    }
    EXPECT_LE(std::ranges::count_if(keys, pinning_verbs::is_registered),
              std::max(256 / get_nprocs(), 1));
  });
}

TEST_F(VerbsPreload, ANewRegistrationOfSharedMemoryNeverTakesOverOneThatIsEnding) {
  on_a_device([&](ibv_pd* domain) {
    const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
    const auto work = [&] {
      for (int round = 0; round < 5000; ++round) reg(domain, shared.at(), kPage);
    };
    { const std::array threads{std::jthread(work), std::jthread(work)}; }
    EXPECT_EQ(pinning_verbs::counts().registrations, 10000U);
  });
}

TEST_F(VerbsPreload, SharedMemoryKeepsItsFaultAround) {
  on_a_device([&](ibv_pd* domain) {
    if (!has_kernel_source()) GTEST_SKIP() << "needs userfaultfd";
    const Pages store(64, MAP_SHARED | MAP_ANONYMOUS);
    const Region local = reg(domain, store.at(), kPage);
    const Region remote = reg(domain, store.at(1), kPage, kRemote);
    EXPECT_NE(userfaultfd::add(userfaultfd::open().get(), store.range()), -EBUSY);
  });
}

TEST_F(VerbsPreload, ADomainThatGetsTheAddressOfAClosedOneStartsEmpty) {
  on_a_device([&](ibv_pd* domain) {
    for (size_t round = 1; round <= 4; ++round) {
      const uint32_t key = reg(domain, pages.at(), kPage)->lkey;
      EXPECT_EQ(reg(domain, pages.at(), kPage)->lkey, key);
      EXPECT_EQ(pinning_verbs::counts().registrations, round);
      ASSERT_EQ(ibv_dealloc_pd(domain), 0);
      domain = pinning_verbs::open_domain();
    }
  });
}

TEST_F(VerbsPreload, ARemoteKeyIsStillRevokedAfterManyInTheSameMapping) {
  on_a_device([&](ibv_pd* domain) {
    if (!has_kernel_source()) GTEST_SKIP() << "needs userfaultfd";
    for (int round = 0; round < 5; ++round) reg(domain, pages.at(8), kPage, kRemote);
    const Region last = reg(domain, pages.at(8), kPage, kRemote);
    raw_munmap(pages.at(8), kPage);
    EXPECT_TRUE(eventually([&] { return !pinning_verbs::is_registered(last->lkey); }));
  });
}

TEST_F(VerbsPreload, TheMappingOfARemoteKeyIsUnregisteredSoonAfterIt) {
  on_a_device([&](ibv_pd* domain) {
    if (!has_kernel_source()) GTEST_SKIP() << "needs userfaultfd";
    const Descriptor programs = userfaultfd::open();
    Region region = reg(domain, pages.at(8), kPage, kRemote);
    EXPECT_EQ(userfaultfd::add(programs.get(), pages.range()), -EBUSY);
    region.reset();
    EXPECT_TRUE(eventually([&] { return userfaultfd::add(programs.get(), pages.range()) == 0; }));
  });
}

TEST_F(VerbsPreload, IdlePinsGiveWayToEachCallThatPins) {
  SKIP_WITHOUT_ROOT();
  const std::vector<std::function<bool(ibv_pd*)>> calls{
      [](ibv_pd* domain) {
        return ibv_create_cq(domain->context, kEntriesOf4MiB, nullptr, nullptr, 0);
      },
      [](ibv_pd*) { return ibv_resize_cq(nullptr, kEntriesOf4MiB) == 0; },
      [](ibv_pd* domain) {
        ibv_cq_init_attr_ex shape{};
        shape.cqe = kEntriesOf4MiB;
        return ibv_create_cq_ex(domain->context, &shape);
      },
      [](ibv_pd* domain) {
        ibv_srq_init_attr shape{};
        shape.attr.max_wr = kEntriesOf4MiB;
        return ibv_create_srq(domain, &shape);
      },
      [](ibv_pd* domain) {
        ibv_qp_init_attr shape{};
        shape.cap.max_send_wr = kEntriesOf4MiB;
        return ibv_create_qp(domain, &shape);
      },
      [](ibv_pd* domain) {
        ibv_qp_init_attr_ex shape{};
        shape.cap.max_send_wr = kEntriesOf4MiB;
        return ibv_create_qp_ex(domain->context, &shape);
      },
      [](ibv_pd*) {
        io_uring ring{};
        const iovec buffer{map(nullptr, 4 * kMiB), 4 * kMiB};
        return io_uring_queue_init(1, &ring, 0) == 0 &&
               io_uring_register_buffers(&ring, &buffer, 1) == 0;
      },
      [](ibv_pd*) {
        return reg(pinning_verbs::open_domain(), map(nullptr, 4 * kMiB), 4 * kMiB) != nullptr;
      }};
  for (const auto& call : calls) {
    with_8_mib_to_lock([&](ibv_pd* domain) {
      const uint32_t key = reg(domain, pages.at(), pages.bytes())->lkey;
      ASSERT_TRUE(pinning_verbs::is_registered(key));
      errno = 0;
      EXPECT_TRUE(call(domain)) << "call " << &call - calls.data();
      EXPECT_EQ(errno, 0) << "call " << &call - calls.data();
    });
  }
}

TEST_F(VerbsPreload, AQueueThatCannotFitStillFails) {
  SKIP_WITHOUT_ROOT();
  with_8_mib_to_lock([&](ibv_pd* domain) {
    const Region held = reg(domain, pages.at(), pages.bytes());
    EXPECT_EQ(ibv_create_cq(domain->context, kEntriesOf4MiB, nullptr, nullptr, 0), nullptr);
    EXPECT_EQ(errno, ENOMEM);
  });
}

TEST_F(VerbsPreload, ASmallBufferKeepsNoLargeRegionPinnedUnderALimit) {
  SKIP_WITHOUT_ROOT();
  with_8_mib_to_lock([&](ibv_pd* domain) {
    reg(domain, pages.at(), pages.bytes() - kPage);
    const Region inside = reg(domain, pages.at(1), kPage);
    const Region across_its_end = reg(domain, pages.at() + pages.bytes() - 2 * kPage, 2 * kPage);
    EXPECT_NE(ibv_create_cq(domain->context, kEntriesOf4MiB, nullptr, nullptr, 0), nullptr);
  });
}

TEST_F(VerbsPreload, MemoryThatWasCachedAndIsNowReadOnlyIsRefusedForWriting) {
  on_a_device([&](ibv_pd* domain) {
    reg(domain, pages.at(), kPage);
    mprotect(pages.at(), kPage, PROT_READ);
    EXPECT_EQ(ibv_reg_mr(domain, pages.at(), kPage, kLocal), nullptr);
    EXPECT_EQ(errno, EFAULT);
  });
}

TEST_F(VerbsPreload, AnArrayInPiecesRegistersASmallMultipleOfItsSize) {
  on_a_device([&](ibv_pd* domain) {
    constexpr size_t kPiece = 32000;
    for (size_t offset = 16; offset + kPiece <= pages.bytes(); offset += kPiece) {
      reg(domain, pages.at() + offset, kPiece);
    }
    EXPECT_LE(pinning_verbs::counts().registered_bytes, 3 * pages.bytes());
  });
}

TEST_F(VerbsPreload, UnmappingOneAliasOfSharedMemoryRevokesNoKey) {
  on_a_device([](ibv_pd* domain) {
    const Descriptor file(memfd_create("test", 0));
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kPage)), 0);
    const Pages one(1, MAP_SHARED, file.get());
    const Pages other(1, MAP_SHARED, file.get());
    const Pages own(1);
    const std::array regions{reg(domain, one.at(), kPage, kRemote),
                             reg(domain, other.at(), kPage, kRemote),
                             reg(domain, own.at(), kPage, kRemote)};
    munmap(one.at(), kPage);
    munmap(own.at(), kPage);
    ASSERT_TRUE(eventually([&] { return !pinning_verbs::is_registered(regions[2]->lkey); }));
    *other.at() = 'x';
    EXPECT_EQ(pinning_verbs::read(one.at(), 1, regions[0]->lkey), "x");
    EXPECT_EQ(pinning_verbs::read(other.at(), 1, regions[1]->lkey), "x");
  });
}

TEST_F(VerbsPreload, ReregistrationOfACachedRegionHasTheDevicesAnswer) {
  on_a_device([&](ibv_pd* domain) {
    *pages.at(0) = 'a';
    *pages.at(1) = 'b';
    const Region region = reg(domain, pages.at(), kPage);
    const uint32_t key = region->lkey;
    const auto move = [&](int flags) {
      return ibv_rereg_mr(region.get(), flags, nullptr, pages.at(1), kPage, 0);
    };
    EXPECT_EQ(move(IBV_REREG_MR_CHANGE_TRANSLATION), IBV_REREG_MR_ERR_CMD);
    EXPECT_EQ(errno, EOPNOTSUPP);
    EXPECT_EQ(move(1 << 20), IBV_REREG_MR_ERR_INPUT);
    EXPECT_EQ(region->lkey, key);
    EXPECT_EQ(pinning_verbs::read(pages.at(0), 1, key), "a");

    pinning_verbs::allow_reregistration(true);
    EXPECT_EQ(move(IBV_REREG_MR_CHANGE_TRANSLATION), 0);
    EXPECT_EQ(region->addr, pages.at(1));
    EXPECT_EQ(pinning_verbs::read(pages.at(1), 1, region->lkey), "b");
    EXPECT_EQ(reg(domain, pages.at(), kPage)->lkey, key);
  });
}

TEST_F(VerbsPreload, ARevokedRegionCanBeGivenNewMemory) {
  on_a_device([&](ibv_pd* domain) {
    pinning_verbs::allow_reregistration(true);
    const Region region = reg(domain, pages.at(), kPage, kRemote);
    munmap(pages.at(), kPage);
    ASSERT_TRUE(eventually([&] { return !pinning_verbs::is_registered(region->lkey); }));
    *pages.at(1) = 'b';
    ASSERT_EQ(
        ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, pages.at(1), kPage, 0),
        0);
    EXPECT_EQ(pinning_verbs::read(pages.at(1), 1, region->lkey), "b");
  });
}

TEST_F(VerbsPreload, ARemoteKeyIsRevokedOnlyWhenAllItsMemoryIsGone) {
  on_a_device([&](ibv_pd* domain) {
    const Region region = reg(domain, pages.at(), 2 * kPage, kRemote);
    munmap(pages.at(0), kPage);
    EXPECT_TRUE(pinning_verbs::is_registered(region->lkey));
    munmap(pages.at(1), kPage);
    EXPECT_TRUE(eventually([&] { return !pinning_verbs::is_registered(region->lkey); }));
  });
}

// The hook runs under the lock of the arena, to which the worker thread frees each region's struct.
TEST_F(VerbsPreload, ATrimOfTheHeapRevokesAKeyBeforeItReturnsAndThenTheOthers) {
  if (kSanitized) GTEST_SKIP() << "needs glibc's allocator";
  on_a_device([&](ibv_pd* domain) {
    mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
    mallopt(M_MXFAST, 0);
    std::vector<Region> regions;
    regions.reserve(20);
    auto* const block = static_cast<char*>(std::malloc(8 * kMiB));
    while (regions.size() < regions.capacity()) {
      regions.push_back(reg(domain, block + kMiB + regions.size() * kPage, 8, kRemote));
    }
    std::free(block);
    malloc_trim(0);
    const auto has_ended = [](const Region& one) {
      return !pinning_verbs::is_registered(one->lkey);
    };
    EXPECT_TRUE(std::ranges::any_of(regions, has_ended));
    EXPECT_TRUE(eventually([&] { return std::ranges::all_of(regions, has_ended); }));
  });
}

TEST_F(VerbsPreload, AnUnmapWaitsForItsKeyWhileAnotherThreadHoldsTheProvidersMutex) {
  on_a_device([&](ibv_pd* domain) {
    const Region region = reg(domain, pages.at(), kPage, kRemote);
    std::atomic<bool> is_held{false};
    const std::jthread holder([&] {
      const std::lock_guard guard(pinning_verbs::mutex_of_deregistration());
      is_held = true;
      sys::sleep_for(50 * sys::kMillisecond);
    });
    must(eventually([&] { return is_held.load(); }), "taking the mutex");
    munmap(pages.at(), kPage);
    EXPECT_FALSE(pinning_verbs::is_registered(region->lkey));
  });
}

TEST_F(VerbsPreload, OdpIsUsedOnlyWhileEveryTransportInUseHasIt) {
  ibv_srq shared_queue{};
  for (const auto& [type, queue, is_paged] :
       std::initializer_list<std::tuple<ibv_qp_type, ibv_srq*, size_t>>{
           {IBV_QPT_RC, nullptr, 1},
           {IBV_QPT_RC, &shared_queue, 0},
           {IBV_QPT_UC, nullptr, 0},
           {IBV_QPT_DRIVER, nullptr, 0}}) {
    ibv_qp_init_attr shape{};
    shape.qp_type = type;
    shape.srq = queue;
    shape.cap.max_send_wr = 1;
    const size_t expected = is_paged;
    on_a_device([&](ibv_pd* domain) {
      setenv("PINWATCH_PROTECT", "odp", 1);
      ASSERT_NE(ibv_create_qp(domain, &shape), nullptr);
      reg(domain, pages.at(), kPage, kRemote);
      EXPECT_EQ(pinning_verbs::counts().paged_registrations, expected) << shape.qp_type;
    });
  }
}

}  // namespace
}  // namespace pinwatch::test
