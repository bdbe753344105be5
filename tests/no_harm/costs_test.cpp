// A cache registers and pins no more than it must: merging, eviction, and the shared budget.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <numeric>
#include <random>
#include <thread>

#include "base/linux/descriptor.h"
#include "tests/support/fake_device.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

TEST(Merging, RegistersASmallMultipleOfWhatIsAskedForInAnyOrder) {
  const Pages array(8 * kMiB / kPage);
  std::mt19937 random(1);
  using Order = std::vector<size_t>;
  const std::map<std::string, std::function<void(Order&)>> orders{
      {"forwards", [](Order&) {}},
      {"backwards", [](Order& order) { std::ranges::reverse(order); }},
      {"shuffled", [&](Order& order) { std::ranges::shuffle(order, random); }},
      {"odd ones first",
       [](Order& order) {
         std::stable_partition(order.begin(), order.end(), [](size_t n) { return n % 2 != 0; });
       }},
      {"from the middle outwards", [](Order& order) {
         const auto middle = static_cast<long>(order.size() / 2);
         std::ranges::sort(order, {},
                           [&](size_t n) { return std::abs(static_cast<long>(n) - middle); });
       }}};
  for (const auto& [name, arrange] : orders) {
    for (const size_t piece : {5000U, 32000U, 500000U}) {
      FakeCache cache(with_limit(SIZE_MAX));
      size_t registered = 0;
      cache.before_register = [&](const pinwatch_region& region) {
        registered += region.length;
        return 0;
      };
      Order order((array.bytes() - 16) / piece);
      std::iota(order.begin(), order.end(), 0);
      arrange(order);
      for (const size_t index : order) cache.key(array.at() + 16 + index * piece, piece);
      EXPECT_LE(registered, 3 * array.bytes()) << name << ", in pieces of " << piece;
      const uint32_t first_pass = cache.registrations;
      for (const size_t index : order) cache.key(array.at() + 16 + index * piece, piece);
      EXPECT_EQ(cache.registrations, first_pass) << name << ", in pieces of " << piece;
    }
  }
}

TEST(Merging, TakesInASmallNeighbourOnlyWhereRegionsOverlap) {
  const Pages pages(8);
  FakeCache cache(with_limit(SIZE_MAX));
  cache.key(pages.at(0), 2 * kPage);
  EXPECT_EQ(Lease(cache, pages.at(2), 2 * kPage)->address, pages.at(2));
  const Lease overlapping(cache, pages.at(2), 4 * kPage);
  EXPECT_EQ(overlapping->address, pages.at(0));
  EXPECT_EQ(overlapping->length, 6 * kPage);
}

TEST(Merging, ARegionKeepsTheCreditOfThoseThatItCovers) {
  const Pages pages(32);
  FakeCache cache(with_limit(SIZE_MAX));
  for (size_t count = 14; count <= 16; ++count) cache.key(pages.at(), count * kPage);
  // Each of these spends about 15 pages, and earns two.
  for (size_t page = 15; page < 19; ++page) {
    EXPECT_EQ(Lease(cache, pages.at(page), 2 * kPage)->address, pages.at()) << page;
  }
}

TEST(Merging, LeavesALargeNeighbourCachedWhenABufferIsUnmapped) {
  const size_t large = kMiB / kPage;
  const Pages pages(large + 4);
  FakeCache cache(with_limit(SIZE_MAX));
  const uint32_t key = cache.key(pages.at(), kMiB);
  cache.key(pages.at(large), 2 * kPage);
  cache.key(pages.at(large), 4 * kPage);
  munmap(pages.at(large), 4 * kPage);
  map_again(pages.at(large), 4 * kPage);
  EXPECT_EQ(cache.key(pages.at(), kMiB), key);
}

TEST(Merging, LetsNoLeaseKeepTheRemoteKeyOfANeighbour) {
  for (const uint32_t access : {PINWATCH_REMOTE_READ, PINWATCH_REMOTE_WRITE}) {
    const Pages pages(6);
    FakeCache cache(with_limit(SIZE_MAX));
    cache.key(pages.at(0), 2 * kPage, access);
    cache.key(pages.at(2), 2 * kPage, access);
    const Lease held(cache, pages.at(2), 4 * kPage, access);
    const uint32_t key = cache.key(pages.at(0), 2 * kPage, access);
    munmap(pages.at(0), 2 * kPage);
    map_again(pages.at(0), 2 * kPage);
    pinwatch_fence(cache);
    EXPECT_FALSE(cache.is_live(key));
  }
}

TEST(Merging, TakesNoRightFromANeighbour) {
  const Pages pages(6);
  FakeCache cache(with_limit(SIZE_MAX));
  cache.key(pages.at(0), 2 * kPage, PINWATCH_LOCAL_WRITE);
  cache.key(pages.at(2), 2 * kPage, 0);
  EXPECT_EQ(Lease(cache, pages.at(2), 4 * kPage, 0)->access, 0U);
}

// Each buffer shares `overlap` bytes with the next, and has been used in part before.
void expect_room_for_all_leases(size_t overlap, size_t used_before) {
  constexpr size_t kBuffers = 48;
  const size_t bytes = 16 * kPage;
  ASSERT_TRUE(set_memlock(64 * bytes));
  become_a_new_user();
  const Pages pages(kBuffers * 16);
  madvise(pages.at(), pages.bytes(), MADV_NOHUGEPAGE);
  PinnedCache cache;
  const auto buffer = [&](size_t index) { return pages.at() + index * (bytes - overlap); };
  for (size_t index = 0; index < kBuffers; ++index) Lease(cache, buffer(index), used_before);
  std::array<pinwatch_lease, kBuffers> leases{};
  for (size_t index = 0; index < kBuffers; ++index) {
    EXPECT_EQ(pinwatch_acquire(cache, buffer(index), bytes, 0, &leases.at(index)), 0) << index;
  }
  for (pinwatch_lease& lease : leases) pinwatch_release(&lease);
}

TEST(Merging, LeavesTheMemlockLimitToTheLeases) {
  SKIP_WITHOUT_IO_URING();
  SKIP_WITHOUT_ROOT();
  for (const size_t overlap : {size_t{0}, size_t{16}, 2 * kPage}) {
    for (const size_t used_before : {size_t{1}, 4 * kPage}) {
      in_child([&] { expect_room_for_all_leases(overlap, used_before); });
    }
  }
}

TEST(Merging, CanBeTurnedOff) {
  auto options = with_limit(SIZE_MAX);
  options.flags = PINWATCH_NO_MERGING;
  const Pages pages(3);
  FakeCache cache(options);
  cache.key(pages.at(0), 2 * kPage);
  EXPECT_EQ(Lease(cache, pages.at(1), 2 * kPage)->address, pages.at(1));
}

TEST(Eviction, ARegionThatCannotStayEvictsNothing) {
  const Pages pages(64);
  auto options = with_limit(8 * kPage);
  options.max_regions = 8;
  options.max_region_bytes = 32 * kPage;
  FakeCache cache(options);
  for (size_t page = 0; page < 8; ++page) cache.key(pages.at(page));
  const pinwatch_acquire_options bypass = with_flags(PINWATCH_BYPASS_CACHE);
  pinwatch_lease uncached;
  ASSERT_EQ(pinwatch_acquire_ex(cache, pages.at(60), kPage, 0, &bypass, &uncached), 0);
  cache.key(pages.at(), 64 * kPage);  // above the largest region
  {
    const Lease above_the_limit(cache, pages.at(), 16 * kPage);
    EXPECT_EQ(cache.key(pages.at(12)), above_the_limit->lkey);
    pinwatch_fence(cache);
  }
  pinwatch_release(&uncached);
  pinwatch_fence(cache);
  EXPECT_EQ(cache.live(), 8U);
  for (size_t page = 0; page < 8; ++page) EXPECT_EQ(cache.key(pages.at(page)), page + 1);
}

TEST(Eviction, ARequestAboveTheMemlockLimitEvictsNothing) {
  SKIP_WITHOUT_IO_URING();
  SKIP_WITHOUT_ROOT();
  in_child([] {
    ASSERT_TRUE(set_memlock(4 * kMiB));
    become_a_new_user();
    const Pages pages(5 * kMiB / kPage);
    PinnedCache cache;
    ASSERT_TRUE(cache.delivers(pages.at(), kPage));
    pinwatch_lease lease;
    EXPECT_EQ(pinwatch_acquire(cache, pages.at(), pages.bytes(), 0, &lease), -ENOMEM);
    EXPECT_EQ(cache.stats().evictions, 0U);
  });
}

TEST(PinBudget, IsSharedByTheCachesThatHaveNoLimitOfTheirOwn) {
  in_child([] {
    ASSERT_TRUE(set_memlock(64 * kPage));
    const Pages pages(48);
    std::array<FakeCache, 3> caches;
    FakeCache apart(with_limit(256 * kPage));
    apart.key(pages.at(), pages.bytes());
    const auto pinned = [&] { return caches[0].live() + caches[1].live() + caches[2].live(); };
    const auto has_its_share = [](FakeCache& cache) {
      return cache.live() >= 14 && cache.live() <= 18;
    };
    // The cache with the most gives way. That takes one round unless the worker is preempted in it.
    EXPECT_TRUE(eventually([&] {
      for (FakeCache& cache : caches) {
        for (size_t page = 0; page < 48; ++page) cache.key(pages.at(page));
        EXPECT_TRUE(eventually([&] { return pinned() == 48; })) << pinned();
      }
      return std::ranges::all_of(caches, has_its_share);
    }));
    EXPECT_EQ(apart.live(), 1U);
  });
}

// Four threads miss on single pages, spread over `in_use` caches, under a budget of 48 pages.
void expect_one_eviction_for_each_miss(size_t in_use) {
  constexpr size_t kMisses = 2000;
  constexpr size_t kAtOnce = 20;
  std::array<FakeCache, 4> caches;
  const Pages pages(caches.size() * kMisses);
  for (size_t first = 0; first < kMisses; first += kAtOnce) {
    std::vector<std::jthread> threads;
    threads.reserve(caches.size());
    for (size_t thread = 0; thread < caches.size(); ++thread) {
      threads.emplace_back([&, thread] {
        for (size_t page = first; page < first + kAtOnce; ++page) {
          caches[thread % in_use].key(pages.at(thread * kMisses + page));
        }
      });
    }
    threads.clear();
    uint64_t evictions = 0;
    for (const FakeCache& cache : caches) evictions += cache.stats().evictions;
    ASSERT_LE(evictions, caches.size() * (first + kAtOnce) - 48) << in_use << " caches";
  }
}

TEST(PinBudget, ThreadsThatMissAtOnceEvictNoMoreThanTheyAdd) {
  in_child([] {
    ASSERT_TRUE(set_memlock(64 * kPage));
    expect_one_eviction_for_each_miss(1);
    expect_one_eviction_for_each_miss(4);
  });
}

TEST(PinBudget, HoldsAgainWhenTheLeasesThatExceededItEnd) {
  for (const bool first_hits : {false, true}) {
    for (const bool second_hits : {false, true}) {
      in_child([&] {
        ASSERT_TRUE(set_memlock(64 * kPage));
        const Pages pages(40);
        auto options = default_options();
        options.idle_ms = UINT32_MAX;
        FakeCache one(options);
        FakeCache other(options);
        const auto lease_of = [&](FakeCache& cache, bool hits) {
          auto missed = std::make_unique<Lease>(cache, pages.at(), pages.bytes());
          return hits ? std::make_unique<Lease>(cache, pages.at(), 1) : std::move(missed);
        };
        const auto first = lease_of(one, first_hits);
        const auto second = lease_of(other, second_hits);
        let_other_threads_finish();
        first->release();
        EXPECT_TRUE(eventually([&] { return one.live() == 0; }));
        EXPECT_EQ(other.live(), 1U);
      });
    }
  }
}

TEST(PinBudget, FollowsTheLimitAsOfTheLatestOpen) {
  in_child([] {
    const rlimit lower{16 * kPage, 64 * kPage};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &lower), 0);
    const FakeCache older;
    ASSERT_TRUE(set_memlock(64 * kPage));
    FakeCache newer;
    const Pages pages(49);
    for (size_t page = 0; page < 48; ++page) newer.key(pages.at(page));
    let_other_threads_finish();
    EXPECT_EQ(newer.live(), 48U);
    older.key(pages.at(48));
    EXPECT_TRUE(eventually([&] { return newer.live() == 47; }));
  });
}

// Returns whether a local region is still there when a later remote one has expired.
bool a_local_region_stays() {
  auto options = default_options();
  options.idle_ms = 20;
  const Pages pages(3);
  FakeCache cache(options);
  const uint32_t local = cache.key(pages.at());
  for (const size_t page : {1U, 2U}) {
    const uint32_t remote = cache.key(pages.at(page), 1, PINWATCH_REMOTE_READ);
    EXPECT_TRUE(eventually([&] { return !cache.is_live(remote); }));
  }
  return cache.is_live(local);
}

TEST(PinBudget, UnderAFiniteLimitIdleRegionsExpireWhateverTheirRights) {
  in_child([] {
    ASSERT_TRUE(set_memlock(64 * kPage));
    EXPECT_FALSE(a_local_region_stays());
  });
}

TEST(PinBudget, WithoutALimitLocalRegionsStay) {
  if (!set_memlock(RLIM_INFINITY)) GTEST_SKIP() << "cannot lift RLIMIT_MEMLOCK; the guest can";
  EXPECT_TRUE(a_local_region_stays());
}

class FileMappings : public testing::Test {
 protected:
  static Descriptor file_in(const char* folder) {
    Descriptor file(open(folder, O_TMPFILE | O_RDWR, 0600));
    must(file.valid() && ftruncate(file.get(), static_cast<off_t>(kPage)) == 0, folder);
    return file;
  }

  static uint32_t kind_of(pinwatch_cache* cache, const Descriptor& file, int flags) {
    return Lease(cache, Pages(1, flags, file.get()).at(), 1)->kind;
  }

  void SetUp() override { SKIP_WITHOUT(PINWATCH_HAS_HOOKS); }
};

TEST_F(FileMappings, OfADiskAreCachedPinnedOnlyOnRequest) {
  const Descriptor file = Descriptor::open("/usr/bin/env", O_RDONLY);
  struct statfs system {};
  if (fstatfs(file.get(), &system) != 0 || system.f_type == TMPFS_MAGIC) {
    GTEST_SKIP() << "/usr is not on a disk";
  }
  const auto kind_with = [&](uint64_t flags, bool has_odp, int sharing) {
    auto options = default_options();
    options.flags = flags;
    FakeCache cache(options);
    cache.has_odp = has_odp;
    char* page = map(nullptr, kPage, sharing, file.get(), PROT_READ);
    const uint32_t kind = Lease(cache, page, 1)->kind;
    munmap(page, kPage);
    return kind;
  };
  for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
    EXPECT_EQ(kind_with(0, false, sharing), PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(kind_with(PINWATCH_CACHE_SHARED_MEMORY, false, sharing), PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(kind_with(0, true, sharing), PINWATCH_KIND_ODP);
    EXPECT_EQ(kind_with(PINWATCH_CACHE_DISK_FILES, false, sharing), PINWATCH_KIND_PINNED);
  }
}

TEST_F(FileMappings, InMemoryAreCachedPinnedOnlyOnRequest) {
  const Descriptor anonymous(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(anonymous.get(), static_cast<off_t>(kPage)), 0);
  for (const uint64_t flags :
       std::array<uint64_t, 3>{0, PINWATCH_CACHE_DISK_FILES, PINWATCH_CACHE_SHARED_MEMORY}) {
    const FakeCache cache(options_with(flags));
    const bool is_cached =
        flags == PINWATCH_CACHE_SHARED_MEMORY || (pinwatch_features() & PINWATCH_HAS_MODULE) != 0;
    const uint32_t kind = is_cached ? PINWATCH_KIND_PINNED : PINWATCH_KIND_UNCACHED;
    EXPECT_EQ(kind_of(cache, anonymous, MAP_SHARED), kind);
    EXPECT_EQ(kind_of(cache, anonymous, MAP_PRIVATE), kind);
    EXPECT_EQ(kind_of(cache, file_in("/dev/shm"), MAP_SHARED), kind);
  }
}

TEST_F(FileMappings, OfTheProgramsOwnDataAreCached) {
  static std::array<char, 16> data{1};
  EXPECT_EQ(Lease(FakeCache(), data.data(), 1)->kind, PINWATCH_KIND_PINNED);
}

TEST_F(FileMappings, OfAnyTmpfsCountAsSharedMemory) {
  SKIP_WITHOUT_MOUNTS();
  in_child([] {
    ASSERT_TRUE(hide_folder("/var/tmp"));
    EXPECT_EQ(kind_of(FakeCache(options_with(PINWATCH_CACHE_SHARED_MEMORY)), file_in("/var/tmp"),
                      MAP_SHARED),
              PINWATCH_KIND_PINNED);
  });
}

}  // namespace
}  // namespace pinwatch::test
