// Memory that another process can truncate stays pinned only while it is leased.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/shm.h>

#include "base/linux/userfaultfd.h"
#include "tests/support/fake_device.h"
#include "tests/support/held_up_call.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr size_t kPoolPages = 64;

char* map_file(int file, int flags) {
  const Descriptor owner(file);
  must(ftruncate(file, static_cast<off_t>(kPoolPages * kPage)) == 0, "ftruncate");
  return map(nullptr, kPoolPages * kPage, flags, file);
}

struct Kind {
  const char* name;
  char* (*make)();
};

const std::array kKinds{
    Kind{"Memfd", [] { return map_file(memfd_create("pool", 0), MAP_SHARED); }},
    Kind{"PrivateFile",
         [] { return map_file(open("/var/tmp", O_TMPFILE | O_RDWR, 0600), MAP_PRIVATE); }},
    Kind{"SharedAnonymous",
         [] { return map(nullptr, kPoolPages * kPage, MAP_SHARED | MAP_ANONYMOUS); }},
    Kind{"SystemV", [] {
           const int id = shmget(IPC_PRIVATE, kPoolPages * kPage, 0600);
           void* const start = shmat(id, nullptr, 0);
           must(shmctl(id, IPC_RMID, nullptr) == 0, "shmget");
           return static_cast<char*>(start);
         }}};

class SharedPool : public testing::TestWithParam<Kind> {
 protected:
  void SetUp() override { SKIP_WITHOUT(PINWATCH_HAS_HOOKS); }

  [[nodiscard]] static bool stays_idle() {
    return (pinwatch_features() & PINWATCH_HAS_MODULE) != 0;
  }

  char* const pool = GetParam().make();
  const size_t bytes = kPoolPages * kPage;
  FakeCache cache;
};
INSTANTIATE_TEST_SUITE_P(Memory, SharedPool, testing::ValuesIn(kKinds),
                         [](const auto& test) { return test.param.name; });

TEST_P(SharedPool, ServesTheTransfersInsideItAndIsDeregisteredByItsRelease) {
  Lease held(cache, pool, bytes, PINWATCH_REMOTE_READ);
  const uint32_t key = held->lkey;
  for (size_t offset = 0; offset < bytes; offset += kPage) {
    EXPECT_EQ(cache.key(pool + offset, kPage, PINWATCH_REMOTE_READ), key);
  }
  held.release();
  EXPECT_EQ(cache.live(), stays_idle() ? 1U : 0U);
}

TEST_P(SharedPool, GoesOnServingUntilTheLastLeaseOnAllOfItHasEnded) {
  Lease first(cache, pool, bytes);
  const uint32_t key = cache.key(pool);
  Lease second(cache, pool, bytes);
  Lease inside(cache, pool, kPage);
  first.release();
  EXPECT_EQ(cache.key(pool + kPage), key);
  second.release();
  EXPECT_EQ(cache.key(pool + kPage) == key, stays_idle()) << "nobody holds these bytes any more";
  EXPECT_TRUE(cache.is_live(key));
  inside.release();
  EXPECT_TRUE(eventually([&] { return stays_idle() || cache.live() == 0; }));
}

// The first request with other rights finds the region under the cache's lock.
TEST_P(SharedPool, IsNotKeptByALeaseInsideItThatHasFewerRights) {
  Lease held(cache, pool, bytes, PINWATCH_LOCAL_WRITE);
  const uint32_t key = held->lkey;
  const Lease inside(cache, pool, kPage, 0);
  ASSERT_EQ(inside->lkey, key);
  held.release();
  EXPECT_EQ(cache.key(pool + kPage, kPage, 0) == key, stays_idle());
}

TEST_P(SharedPool, ServesNothingAfterItsUnmapAlthoughItsLeaseIsHeld) {
  const Lease held(cache, pool, bytes);
  EXPECT_EQ(cache.key(pool), held->lkey);
  munmap(pool, bytes);
  EXPECT_NE(cache.key(map_again(pool, bytes)), held->lkey);
}

TEST_P(SharedPool, IsNeitherMergedNorWidened) {
  if (stays_idle()) GTEST_SKIP() << "with the module it is like any other memory";
  pinwatch_cache_options options = default_options();
  options.alignment = 4 * kPage;
  const FakeCache aligned(options);
  const Lease first(aligned, pool + kPage + 8, 2 * kPage);
  const Lease across(aligned, pool + 2 * kPage, 2 * kPage);
  const Lease beside(aligned, pool + kPage, 8);
  EXPECT_EQ(first.extent(), Range::clamped(address_of(pool + kPage + 8), 2 * kPage));
  EXPECT_EQ(across.extent(), Range::clamped(address_of(pool + 2 * kPage), 2 * kPage));
  EXPECT_NE(beside->lkey, first->lkey);
}

TEST_P(SharedPool, ThatWasRegisteredInTheBackgroundServesThemToo) {
  ASSERT_EQ(pinwatch_start_acquire(cache, pool, bytes, 0, 1, nullptr, 0), 0);
  pinwatch_completion done;
  ASSERT_TRUE(eventually([&] { return pinwatch_read_completions(cache, &done, 1) == 1; }));
  ASSERT_EQ(done.status, 0);
  EXPECT_EQ(cache.key(pool + kPage), done.lease.first.keys[0].lkey);
  pinwatch_release(&done.lease.lease);
  EXPECT_EQ(cache.live(), stays_idle() ? 1U : 0U);
}

TEST_P(SharedPool, IsNeverValidForACacheOfTheCallersOwnAndStillHasEvents) {
  const Notifier notifier;
  ASSERT_EQ(pinwatch_watch(notifier, pool, bytes, 1), 0);
  EXPECT_EQ(pinwatch_valid(notifier, 1), stays_idle() ? 1 : 0);
  munmap(pool, bytes);
  EXPECT_TRUE(notifier.readable(30000));
}

TEST_P(SharedPool, KeepsItsRegionAcrossAFork) {
  const Lease held(cache, pool, bytes);
  in_child([] {});
  if (sys::kernel_is_at_least(5, 12)) {
    EXPECT_EQ(cache.key(pool), held->lkey);
  }
}

// Another userfaultfd is refused a mapping for as long as ours has it, and has no fault-around.
class SharedStore : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(kBothSources);
    if (!sys::kernel_is_at_least(5, 19)) GTEST_SKIP() << "userfaultfd does not watch shared memory";
    ASSERT_EQ(ftruncate(file.get(), 64 * kMiB), 0);
  }

  [[nodiscard]] bool is_registered(size_t from = 0) const {
    return userfaultfd::add(userfaultfd::open().get(),
                            Range::clamped(address_of(store + from), 64 * kMiB - from)) == -EBUSY;
  }

  const Descriptor file{memfd_create("store", 0)};
  const Pages with_a_neighbour{65 * kMiB / kPage};
  char* const store = map(with_a_neighbour.at(), 64 * kMiB, MAP_SHARED | MAP_FIXED, file.get());
};

TEST_F(SharedStore, IsLeftToTheHooksWhileItIsLeased) {
  in_child([&] {  // an earlier test's raw call would rule the hooks out
    const FakeCache cache;
    const Lease all(cache, store, 64 * kMiB);
    EXPECT_FALSE(is_registered());
  });
}

// The neighbour makes the call fail, and so the hook registers the mapping again.
TEST_F(SharedStore, IsUnregisteredIfItsLastRegionEndsDuringAnMremap) {
  FakeCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
  cache.key(store);
  ASSERT_TRUE(is_registered());
  ASSERT_TRUE(before_first_call(
      SYS_mremap, 64 * kMiB, [&] { EXPECT_EQ(mremap(store, 64 * kMiB, 65 * kMiB, 0), MAP_FAILED); },
      [&] { pinwatch_flush(cache); }));
  EXPECT_TRUE(eventually([&] { return !is_registered(); }));
}

// The flush holds the registry's lock while it unregisters the neighbour.
TEST_F(SharedStore, IsNotRegisteredByAnMremapThatCannotReadTheRecord) {
  FakeCache cache;
  cache.key(store + 64 * kMiB);
  ASSERT_TRUE(before_first_ioctl(
      UFFDIO_UNREGISTER, [&] { pinwatch_flush(cache); },
      [&] { EXPECT_EQ(mremap(store, 64 * kMiB, 65 * kMiB, 0), MAP_FAILED); }));
  EXPECT_FALSE(is_registered());
}

TEST_F(SharedStore, WithoutHooksIsRegisteredOnlyWhileALargePartIsLeased) {
  with_sources("kernel", [&] {
    const FakeCache cache;
    Lease page(cache, store, kPage);
    EXPECT_FALSE(is_registered());
    Lease half(cache, store + 32 * kMiB, 32 * kMiB);
    EXPECT_TRUE(is_registered());
    EXPECT_EQ(cache.key(store + 40 * kMiB), half->lkey);
    half.release();
    EXPECT_TRUE(eventually([&] { return !is_registered(); }));
  });
}

// The kernel merges no two mappings that were made through different opens of a file.
TEST_F(SharedStore, ANeighbourThatCannotMergeDoesNotStayRegistered) {
  const FakeCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
  const Descriptor again(open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDWR));
  const Lease lease(cache, store, kPage);
  ASSERT_TRUE(is_registered());
  ASSERT_EQ(mmap(store + kMiB, 63 * kMiB, kReadWrite, MAP_SHARED | MAP_FIXED, again.get(), kMiB),
            store + kMiB);
  EXPECT_TRUE(eventually([&] { return !is_registered(kMiB); }));
  EXPECT_TRUE(is_registered());
}

TEST_F(SharedStore, IsUnregisteredWhenItsOnlyRegionIsMappedOver) {
  const FakeCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
  std::memset(store, 1, 32 * kMiB);  // so that the worker runs before the call has ended
  cache.key(store);
  ASSERT_TRUE(is_registered());
  map(store, 32 * kMiB, MAP_SHARED | MAP_FIXED, file.get());
  EXPECT_TRUE(eventually([&] { return !is_registered(); }));
}

TEST_F(SharedStore, IsUnregisteredAfterItsLastWatchWhateverItsNeighbourHas) {
  const FakeCache cache;
  cache.key(store + 64 * kMiB);
  const Notifier notifier;
  ASSERT_EQ(pinwatch_watch(notifier, store, 1, 1), 0);
  Lease page(cache, store, kPage);
  EXPECT_TRUE(is_registered());
  ASSERT_EQ(pinwatch_unwatch(notifier, 1), 0);
  page.release();
  EXPECT_TRUE(eventually([&] { return !is_registered(); }));
}

}  // namespace
}  // namespace pinwatch::test
