// What real cards and their drivers do, and Soft-RoCE does not. All of it is simulated.
#include <bit>
#include <set>

#include "base/libibverbs.h"
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

// As in mlx5, a free key waits on a stack for its power of two of pages, and comes back unchanged.
class KeysBySize {
 public:
  KeysBySize() {
    const pinwatch_backend backend{sizeof(backend),
                                   this,
                                   [](void* self, pinwatch_region* region) {
                                     return static_cast<KeysBySize*>(self)->take(*region);
                                   },
                                   [](void* self, const pinwatch_region* region) {
                                     return static_cast<KeysBySize*>(self)->give(*region);
                                   },
                                   nullptr,
                                   nullptr,
                                   0};
    must(pinwatch_cache_open(&backend, nullptr, &cache) == 0, "pinwatch_cache_open");
  }
  ~KeysBySize() {
    EXPECT_EQ(pinwatch_cache_close(cache), 0);
    EXPECT_EQ(pinned_, 0U);
  }
  KeysBySize(const KeysBySize&) = delete;
  KeysBySize& operator=(const KeysBySize&) = delete;

  uint32_t use_once(size_t bytes) const {
    const Pages pages(bytes / kPage);
    const uint32_t key = Lease(cache, pages.at(), bytes, PINWATCH_REMOTE_WRITE)->rkey;
    munmap(pages.at(), bytes);
    pinwatch_fence(cache);
    return key;
  }

  pinwatch_cache* cache = nullptr;
  size_t memlock = SIZE_MAX;

 private:
  std::vector<uint32_t>& stack_of(const pinwatch_region& region) {
    return stacks_[std::max<size_t>(std::bit_ceil(extent_of(region).pages().size() / kPage), 4)];
  }

  int take(pinwatch_region& region) {
    const std::lock_guard guard(mutex_);
    EXPECT_TRUE(is_mapped(region.address, region.length));
    if (pinned_ + region.length > memlock) return -ENOMEM;
    pinned_ += region.length;
    std::vector<uint32_t>& stack = stack_of(region);
    if (stack.empty()) stack.push_back(++last_index_ << 8);
    region.rkey = stack.back();
    stack.pop_back();
    return 0;
  }

  int give(const pinwatch_region& region) {
    const std::lock_guard guard(mutex_);
    pinned_ -= region.length;
    stack_of(region).push_back(region.rkey);
    return 0;
  }

  std::mutex mutex_;
  std::map<size_t, std::vector<uint32_t>> stacks_;
  uint32_t last_index_ = 0;
  size_t pinned_ = 0;
};

TEST(Mlx5, NoKeyComesBackWithinTheQuarantineWhateverTheSizes) {
  const KeysBySize driver;
  std::set<uint32_t> keys;
  const sys::Nanos start = sys::now();
  for (size_t round = 0; round < 150 && sys::now() - start < 9 * sys::kSecond; ++round) {
    const size_t pages = std::array<size_t, 5>{1, 300, 5, 64, 33}[round % 5];
    EXPECT_TRUE(keys.insert(driver.use_once(pages * kPage)).second) << "round " << round;
  }
}

TEST(Mlx5, ParkedKeysGiveWayToARegistrationThatNeedsTheirMemory) {
  KeysBySize driver;
  driver.memlock = 256 * kPage;
  for (int round = 0; round < 4; ++round) driver.use_once(32 * kPage);
  const Pages pages(256);
  EXPECT_EQ(Lease(driver.cache, pages.at(), pages.bytes()).extent(), pages.range());
}

TEST(OdpTransports, AReceiveThroughASharedQueueNeedsItsOwnCapability) {
  constexpr uint32_t kPlain =
      IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
  ibv_device_attr_ex device{};
  device.odp_caps.general_caps = IBV_ODP_SUPPORT;
  for (const uint32_t shared : {0U, uint32_t{IBV_ODP_SUPPORT_SRQ_RECV}}) {
    device.xrc_odp_caps = device.odp_caps.per_transport_caps.rc_odp_caps = kPlain | shared;
    for (const uint64_t transports : {uint64_t{PINWATCH_TRANSPORT_XRC},
                                      uint64_t{PINWATCH_TRANSPORT_RC | PINWATCH_TRANSPORT_SRQ}}) {
      EXPECT_EQ(libibverbs::can_page(device, transports, PINWATCH_LOCAL_WRITE), shared != 0);
      EXPECT_TRUE(libibverbs::can_page(device, transports, PINWATCH_REMOTE_READ));
    }
    EXPECT_TRUE(libibverbs::can_page(device, PINWATCH_TRANSPORT_RC, PINWATCH_LOCAL_WRITE));
  }
}

TEST(NvidiaHmm, LeavesUserfaultfdOffUnlessItIsAskedFor) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  SKIP_WITHOUT_MOUNTS();
  const auto expect_kernel_source = [](const char* disabled, const char* sources, bool expected) {
    in_child([&] {
      ASSERT_TRUE(hide_folder("/sys/module"));
      std::filesystem::create_directories("/sys/module/nvidia_uvm/parameters");
      std::ofstream("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm") << disabled;
      setenv("PINWATCH_SOURCES", sources, 1);
      EXPECT_EQ((pinwatch_features() & PINWATCH_HAS_KERNEL) != 0, expected) << disabled << sources;
    });
  };
  expect_kernel_source("N\n", "", false);
  expect_kernel_source("N\n", "both", true);
  expect_kernel_source("Y\n", "", true);
}

TEST(OmniPath, KeepsLibfabricsOwnMonitor) {
#ifndef PINWATCH_HAS_FABRIC_HEADERS
  GTEST_SKIP() << "built without libfabric";
#endif
  SKIP_WITHOUT_MOUNTS();
  in_child([] {
    ASSERT_TRUE(hide_folder("/dev"));
    std::ofstream("/dev/hfi1_0").put('\n');
    EXPECT_EQ(pinwatch_attach_libfabric(), -EOPNOTSUPP);
  });
}

}  // namespace
}  // namespace pinwatch::test
