// What a miss on GPU memory registers and asks of the driver, on the fake.
#include <deque>

#include "base/linux/descriptor.h"
#include "tests/gpu/card.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/process.h"

namespace pinwatch::test::cuda {
namespace {

class Tensors : public testing::Test {
 protected:
  Tensors() {
    setenv("PINWATCH_GPU", "cuda", 1);
    pinwatch_features();
  }
  void SetUp() override {
    ASSERT_TRUE(has_gpu());
    use_primary_context();
  }

  static Range extent(pinwatch_cache* cache, Address address, size_t bytes = 4) {
    return Lease(cache, pointer_to(address), bytes).extent();
  }
  static uint64_t questions() { return fake_cuda::controls()->questions_of_this_thread(); }
  static bool orders_copies() { return get<unsigned>("cuCtxGetFlags") == kContextSyncMemops; }
};

TEST_F(Tensors, TwoHundredOfOneAllocationMakeOneRegistration) {
  GpuCache cache;
  constexpr size_t kTensor = 10 * kKiB;
  for (const Address allocation : {allocate(), allocate_from_pool(), map_blocks(1)}) {
    const uint64_t before = cache.stats().registrations;
    for (uint32_t index = 0; index < 200; ++index) {
      const Address tensor = allocation + (index * 77 + 100) % 200 * kTensor;
      write_word(tensor + kTensor - 4, index);
      EXPECT_EQ(cache.send(tensor, kTensor), index);
    }
    EXPECT_EQ(cache.stats().registrations - before, 1U);
  }
}

// sysfs is made up, so that the GPUs have these windows.
TEST(LargerAllocations, AreRegisteredInAlignedPartsWithinTheWindowAndTheLimits) {
  SKIP_WITHOUT_MOUNTS();
  ASSERT_TRUE(hide_folder("/sys/bus"));
  const auto add_gpu = [](const std::string& name, const char* resource, size_t window) {
    const std::filesystem::path folder = "/sys/bus/pci/drivers/nvidia/" + name;
    std::filesystem::create_directories(folder);
    for (const auto& [file, bytes] : {std::pair{"resource0", 16 * kMiB}, {resource, window}}) {
      std::ofstream(folder / file).close();
      std::filesystem::resize_file(folder / file, bytes);
    }
  };
  ASSERT_TRUE(has_gpu());
  use_primary_context();
  allocate();
  const Range large = Range::clamped(allocate(130 * kMiB), 130 * kMiB);
  allocate();
  pinwatch_cache_options options = gpu_options();
  const auto expect_parts_of = [&](size_t part) {
    const GpuCache cache(options);
    for (const Address address : {large.start, large.start + 65 * kMiB, large.end - 4}) {
      EXPECT_EQ(Lease(cache, pointer_to(address), 4).extent(),
                Range::clamped(address, 4).aligned(part).intersection(large));
    }
  };
  expect_parts_of(8 * kMiB);
  add_gpu("0000:17:00.0", "resource2", size_t{128} << 30);
  expect_parts_of(64 * kMiB);
  add_gpu("0000:2a:00.0", "resource1", size_t{1} << 30);
  expect_parts_of(32 * kMiB);
  options.max_gpu_bytes = 20 * kMiB;
  expect_parts_of(4 * kMiB);
  options.max_region_bytes = 3 * kMiB;
  expect_parts_of(2 * kMiB);
  options.flags |= PINWATCH_NO_MERGING;
  expect_parts_of(kPage);
}

TEST_F(Tensors, LeasedOnesOfManyAllocationsAndCachesLeaveMostOfASmallWindowFree) {
  if (std::filesystem::exists("/sys/bus/pci/drivers/nvidia")) {
    GTEST_SKIP() << "this machine's GPUs may have a larger window";
  }
  fake_cuda::controls()->bar_bytes = 48 * kMiB;
  const std::array<GpuCache, 2> caches;
  std::deque<Lease> leases;
  for (size_t index = 0; index < 40; ++index) {
    leases.emplace_back(caches.at(index % 2), pointer_to(allocate(4 * kMiB)), kPage);
  }
  EXPECT_EQ(leases.front()->length, 4 * kMiB);
  EXPECT_EQ(caches[0].stats().gpu_bytes + caches[1].stats().gpu_bytes, 32 * kMiB + 32 * kPage);
}

TEST_F(Tensors, RegionsMergeAndAreAlignedOnlyWithinTheirBuffer) {
  pinwatch_cache_options options = gpu_options();
  options.max_pinned_bytes = SIZE_MAX;  // so that it merges under any memlock limit
  options.max_gpu_bytes = 4 * kPage;    // so that it takes no more than the pages
  const GpuCache merging(options);
  options = options_with(PINWATCH_CACHE_CUDA | PINWATCH_NO_MERGING);
  options.alignment = 4 * kBlock;
  const GpuCache aligned(options);
  allocate();
  const Address address = allocate();
  allocate();
  EXPECT_EQ(extent(aligned, address + kMiB), Range::clamped(address, kBlock));
  merging.key(address, 2 * kPage);
  EXPECT_EQ(extent(merging, address + kPage, 2 * kPage), Range::clamped(address, 3 * kPage));
  EXPECT_EQ(merging.stats().merges, 1U);
}

TEST_F(Tensors, WhereTheAllocationDoesNotFitTheBarTheTensorIsRegisteredAndNothingIsEvicted) {
  const GpuCache cache;
  fake_cuda::controls()->bar_bytes = kBlock + kMiB;
  const Address first = allocate();
  const Address second = allocate();
  const uint32_t kept = cache.key(first);
  EXPECT_EQ(extent(cache, second), Range::clamped(second, kPage));
  EXPECT_EQ(cache.key(first), kept);
}

TEST_F(Tensors, AMissAsksAboutEachBufferOnce) {
  GpuCache cache;
  const auto asked_by = [&](Address address, size_t bytes, uint32_t access) {
    const uint64_t before = questions();
    uint64_t asked = 0;
    // The card asks too.
    cache.before_register = [&](const auto&) { return asked = questions() - before, 0; };
    cache.key(address, bytes, access);
    cache.before_register = nullptr;
    return asked;
  };
  const Address plain = allocate();
  EXPECT_EQ(asked_by(plain, 4, 0), 1U);
  EXPECT_EQ(asked_by(plain, 4, PINWATCH_REMOTE_WRITE), 1U) << "although it has a region";
  // The driver gives a mapping's identity, start and size only one at a time.
  EXPECT_EQ(asked_by(map_blocks(5), 5 * kBlock, 0), 5 * 4U);
}

TEST_F(Tensors, ALeaseSaysThatItsBufferHasGoneAlsoUnseen) {
  const GpuCache cache;
  const Address address = allocate();
  const Lease lease(cache, pointer_to(address), 4);
  EXPECT_EQ(pinwatch_is_stale(lease.get(), pointer_to(address), 4), 0);
  call_unseen("cuMemFree_v2", address);
  EXPECT_EQ(pinwatch_is_stale(lease.get(), pointer_to(address), 4), 1);
}

TEST_F(Tensors, AMissSetsSyncMemopsOnTheBufferAndTheOpenOnTheContexts) {
  const Handle other = get("cuDevicePrimaryCtxRetain", 1);
  const Address plain = allocate();
  std::thread([&] {
    GpuCache().key(plain);
    EXPECT_EQ(get("cuCtxGetCurrent"), 0U);
  }).join();
  EXPECT_EQ(attribute(plain, kSyncMemops), 1U);
  EXPECT_TRUE(orders_copies());
  run("cuDevicePrimaryCtxRelease_v2", 0);
  EXPECT_EQ(buffer_id(plain), kNoBuffer) << "we have kept no reference to the context";
  run("cuCtxSetCurrent", other);
  EXPECT_TRUE(orders_copies());
}

TEST_F(Tensors, AContextThatBeginsLaterGetsSyncMemopsAsItBegins) {
  get("cuCtxCreate_v2", 0, 1);
  EXPECT_FALSE(orders_copies()) << "no cache has asked for it";
  const GpuCache cache;
  EXPECT_TRUE(orders_copies());
  run("cuDevicePrimaryCtxReset_v2", 0);
  use_primary_context();
  EXPECT_TRUE(orders_copies());
  const Handle own = get("cuCtxCreate_v2", 0, 0);
  EXPECT_EQ(get("cuCtxGetCurrent"), own);
  EXPECT_TRUE(orders_copies());
}

// Either could deadlock with the launch of a kernel.
TEST_F(Tensors, NeitherAMissNorAFurtherRetainSetsTheFlagsOfAContext) {
  const GpuCache cache;
  run("cuCtxSetFlags", 0);
  use_primary_context();
  static int messages = 0;
  pinwatch_set_log([](void*, const char*) { ++messages; }, nullptr);
  cache.key(allocate());
  EXPECT_EQ(messages, 0);
  cache.key(map_blocks(1));
  cache.key(map_blocks(1));
  EXPECT_FALSE(orders_copies());
  EXPECT_EQ(messages, 1);
}

TEST_F(Tensors, TheCallersDmaBufReachesVerbsWithNoCallOfTheDriver) {
  static ibv_pd* const domain = pinning_verbs::open_domain();
  pinning_verbs::use_gpu();
  pinwatch_cache* cache = nullptr;
  ASSERT_EQ(pinwatch_cache_open_verbs(domain, nullptr, &cache), 0);
  const Address address = allocate();
  write_word(address + kMiB + 8, 'x');
  const Descriptor dmabuf(get<int>("cuMemGetHandleForAddressRange", address, kBlock, 1, 0));
  pinwatch_acquire_options options = with_flags(PINWATCH_WHILE_LEASED | PINWATCH_DMABUF);
  options.memory = PINWATCH_MEMORY_CUDA;
  options.dmabuf_fd = dmabuf.get();
  options.dmabuf_offset = kMiB;
  {
    const uint64_t calls = fake_cuda::controls()->calls_of_this_thread();
    const Lease pool(cache, pointer_to(address + kMiB), kMiB, PINWATCH_REMOTE_WRITE, options);
    const Lease part(cache, pointer_to(address + kMiB + 8), 4, 0,
                     with_flags(PINWATCH_WHILE_LEASED));
    EXPECT_EQ(fake_cuda::controls()->calls_of_this_thread(), calls);
    EXPECT_EQ(pinning_verbs::read(pointer_to(address + kMiB + 8), 1, part->lkey), "x");
    EXPECT_EQ(pinning_verbs::counts().dmabuf_registrations, 1U);
  }
  pinning_verbs::allow_dmabufs(false);
  pinwatch_lease lease;
  EXPECT_EQ(pinwatch_acquire_ex(cache, pointer_to(address + kMiB), 4, 0, &options, &lease),
            -EOPNOTSUPP);
  EXPECT_EQ(pinwatch_cache_close(cache), 0);
}

}  // namespace
}  // namespace pinwatch::test::cuda
