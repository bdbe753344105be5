#include "base/linux/descriptor.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class IoUring : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_IO_URING(); }
  Pages pages{16};
};

TEST_F(IoUring, DeliversTheNewPagesAfterARemap) {
  PinnedCache cache;
  EXPECT_TRUE(cache.delivers(pages.at(), pages.bytes()));
  EXPECT_TRUE(cache.delivers(pages.at() + 3, 100));
  munmap(pages.at(), pages.bytes());
  map_again(pages.at(), pages.bytes());
  EXPECT_TRUE(cache.delivers(pages.at(), pages.bytes()));
  EXPECT_EQ(cache.stats().registrations, 2U);
}

TEST_F(IoUring, AFenceUnpinsAndKillsTheIndex) {
  PinnedCache cache;
  const auto kernel_lists_it = [&] {
    std::ifstream info("/proc/self/fdinfo/" + std::to_string(cache.ring().descriptor()));
    std::ostringstream entry;
    entry << static_cast<void*>(pages.at()) << '/' << pages.bytes();
    return std::string(std::istreambuf_iterator<char>(info), {}).find(entry.str()) !=
           std::string::npos;
  };
  const uint32_t index = Lease(cache, pages.at(), pages.bytes())->lkey;
  EXPECT_TRUE(kernel_lists_it());
  munmap(pages.at(), pages.bytes());
  ASSERT_EQ(pinwatch_fence(cache), 0);
  EXPECT_FALSE(kernel_lists_it());
  EXPECT_THROW(cache.ring().send(pages.at(), 1, index), std::system_error);
}

TEST_F(IoUring, OnlyARingWithoutBuffersOpens) {
  pinwatch_cache* cache = nullptr;
  EXPECT_EQ(
      pinwatch_cache_open_io_uring(Descriptor::open("/dev/null", O_RDWR).get(), nullptr, &cache),
      -EOPNOTSUPP);
  loopback::IoUring ring;
  for (int round = 0; round < 2; ++round) {
    ASSERT_EQ(pinwatch_cache_open_io_uring(ring.descriptor(), nullptr, &cache), 0);
    ASSERT_EQ(pinwatch_cache_close(cache), 0);
  }
  ring.pin(pages.at(), kPage);
  EXPECT_EQ(pinwatch_cache_open_io_uring(ring.descriptor(), nullptr, &cache), -EBUSY);
}

TEST_F(IoUring, AChildLeavesItsParentsBuffersAlone) {
  PinnedCache cache;
  const Lease counted(cache, pages.at(), kPage);
  Lease in_slot(cache, pages.at(), kPage);
  in_child([&] {
    pinwatch_lease lease;
    EXPECT_EQ(pinwatch_acquire(cache, pages.at(), 1, 0, &lease), -ESTALE);
    in_slot.release();
    munmap(pages.at(), kPage);
    EXPECT_EQ(pinwatch_cache_close(cache), 0);
    EXPECT_TRUE(PinnedCache().delivers(pages.at(1), kPage));
  });
  EXPECT_TRUE(arrives(cache.ring(), pages.at(), kPage, counted->lkey));
}

}  // namespace
}  // namespace pinwatch::test
