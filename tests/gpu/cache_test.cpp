// The cache of GPU memory, on the fake driver. Each test has a process of its own.
#include <pinwatch/grants.h>
#include <rdma/fi_domain.h>

#include "tests/gpu/card.h"
#include "tests/support/notifier.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/process.h"

namespace pinwatch::test::cuda {
namespace {

fake_cuda::Controls& fake() {
  static fake_cuda::Controls* const only = (driver(), fake_cuda::controls());
  return *only;
}

template <class Body>
uint64_t driver_calls_of(Body body) {
  const uint64_t before = fake().calls_of_this_thread();
  body();
  return fake().calls_of_this_thread() - before;
}

Address allocate_with(uint32_t word, size_t bytes = kBlock) {
  const Address address = allocate(bytes);
  return write_word(address, word), address;
}

int acquire_error(pinwatch_cache* cache, Address address, size_t bytes) {
  pinwatch_lease lease;
  const int error = pinwatch_acquire(cache, pointer_to(address), bytes, 0, &lease);
  pinwatch_release(&lease);
  return error;
}

// It runs once, inside the next call that frees memory.
void before_the_next_return(std::function<void()> body) {
  static std::function<void()> pending;
  pending = std::move(body);
  fake().before_return = [] { fake().before_return = nullptr, pending(); };
}

class OnTheFake : public testing::Test {
 protected:
  OnTheFake() {
    setenv("PINWATCH_GPU", "cuda", 1);
    pinwatch_features();
  }

  void SetUp() override {
    ASSERT_TRUE(has_gpu());
    use_primary_context();
  }
};

// The parameter says whether the calls are intercepted.
class EitherWay : public OnTheFake, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    OnTheFake::SetUp();
    if (!GetParam()) bypass_the_hooks();
    ASSERT_EQ(is_intercepted(), GetParam());
  }

  template <class... Arguments>
  static void lose(const char* name, Arguments... arguments) {
    ASSERT_EQ(GetParam() ? call(name, arguments...) : call_unseen(name, arguments...), kSuccess);
  }

  GpuCache cache;
};
INSTANTIATE_TEST_SUITE_P(Gpu, EitherWay, testing::Bool(),
                         [](const auto& test) { return test.param ? "Intercepted" : "Unseen"; });

TEST_P(EitherWay, AHitAsksTheDriverExceptForHostMemory) {
  const Pages pages(1);
  for (const Address address :
       {allocate(), allocate_from_pool(), map_blocks(3), address_of(pages.at())}) {
    const uint32_t key = cache.key(address);
    const uint64_t calls = driver_calls_of([&] { EXPECT_EQ(cache.key(address), key); });
    EXPECT_EQ(calls != 0, address != address_of(pages.at()));
  }
}

TEST_P(EitherWay, SmallBuffersInOnePageAreCachedAndFreedEachByItself) {
  const Address first = allocate_with(1, 256);
  const Address second = allocate_with(2, 256);
  const uint32_t kept = cache.key(first, 256);
  const uint32_t lost = cache.key(second, 256);
  EXPECT_EQ(cache.send(second), 2U);
  EXPECT_EQ(cache.key(first), kept);
  EXPECT_EQ(cache.key(second), lost);
  EXPECT_EQ(cache.key(first), kept) << "so the other is found under the lock";
  lose("cuMemFree_v2", second);
  ASSERT_EQ(allocate(256), second);
  EXPECT_NE(cache.key(second), lost);
  EXPECT_EQ(cache.key(first), kept);
}

TEST_P(EitherWay, ABufferOfManyMappingsIsOneRegionAndAHitLooksAtTheMappingsThatItSpans) {
  const Address address = map_blocks(40);
  write_word(address + 40 * kBlock - 4, 7);
  EXPECT_EQ(cache.send(address, 40 * kBlock), 7U);
  const uint32_t key = cache.key(address, 40 * kBlock);
  EXPECT_EQ(cache.stats().registrations, 1U);
  EXPECT_LE(driver_calls_of([&] { EXPECT_EQ(cache.key(address + 20 * kBlock), key); }), 2U);
  lose("cuMemUnmap", address + 20 * kBlock, kBlock);
  EXPECT_EQ(acquire_error(cache, address, 40 * kBlock), -EFAULT);
  write_word(map_at(address + 20 * kBlock, create()), 8);
  EXPECT_EQ(cache.send(address + kBlock, 19 * kBlock + 4), 8U);
}

TEST_P(EitherWay, OtherMemoryUnderTheSameBufferIdIsNoticed) {
  fake().keeps_buffer_ids = true;
  const Address address = map_blocks(1);
  const uint64_t id = buffer_id(address);
  cache.key(address);
  lose("cuMemUnmap", address, kBlock);
  write_word(map_at(address, create()), 8);
  ASSERT_EQ(buffer_id(address), id);
  EXPECT_EQ(cache.send(address), 8U);
}

TEST_P(EitherWay, AFreedBuffersRegistrationGoesWithNoFurtherCall) {
  const Address address = allocate();
  cache.key(address);
  lose("cuMemFree_v2", address);
  if (GetParam()) {
    EXPECT_EQ(cache.live(), 0U);
  }
  EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
}

TEST_P(EitherWay, AFenceDeregistersWhatHasBeenFreed) {
  const Address address = allocate();
  cache.key(address);
  lose("cuDevicePrimaryCtxReset_v2", 0);
  EXPECT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(cache.live(), 0U);
  EXPECT_EQ(cache.stats().gpu_bytes, 0U);
}

TEST_P(EitherWay, ALeaseOutlivesTheFreeAndTheNextOwnerGetsAnotherRegion) {
  const Address address = allocate_with(1);
  cache.key(address);
  Lease held(cache, pointer_to(address), 4);
  lose("cuMemFree_v2", address);
  ASSERT_EQ(allocate_with(2), address);
  EXPECT_EQ(cache.send(address), 2U);
  EXPECT_EQ(cache.read(held->lkey, address), 1U);
  held.release();
  EXPECT_TRUE(eventually([&] { return cache.live() == 1; }));
}

TEST_P(EitherWay, ABufferThatIsAcquiredAfterItsFreeWasQueuedIsNotStale) {
  const Address address = allocate_with(1);
  lose("cuMemFreeAsync", address, 0);
  EXPECT_EQ(cache.send(address), 1U);
  EXPECT_EQ(cache.send(address), 1U);
  run("cuCtxSynchronize");
  ASSERT_EQ(allocate_with(2), address);
  EXPECT_EQ(cache.send(address), 2U);
}

TEST_P(EitherWay, AnAddressThatComesBackBeforeTheCallReturnsIsNotStale) {
  const auto cell = [&](auto lose_it) {
    const Address address = allocate_with(1);
    cache.key(address), cache.key(address);
    uint32_t key = 0;
    before_the_next_return([&] {
      std::thread([&] {
        use_primary_context();
        ASSERT_EQ(allocate_with(2), address);
        EXPECT_EQ(cache.send(address), 2U);
        key = cache.key(address);
      }).join();
    });
    lose_it(address);
    EXPECT_EQ(cache.key(address), key)
        << "the end of the call must not take the new owner's region";
    lose("cuMemFree_v2", address);
  };
  cell([](Address address) { lose("cuMemFree_v2", address); });
  cell([](Address) { lose("cuDevicePrimaryCtxReset_v2", 0); });
}

// A free waits for the GPU, whose kernel may be waiting for one more transfer.
TEST_P(EitherWay, ABufferThatIsAcquiredWhileItsFreeWaitsIsNotStale) {
  for (const bool resets : {true, false}) {
    static std::function<void()> while_waiting;
    const Address address = allocate_with(1);
    while_waiting = [&] { cache.key(address), cache.key(address); };
    fake().before_loss = [] { fake().before_loss = nullptr, while_waiting(); };
    before_the_next_return([&] {
      use_primary_context();
      ASSERT_EQ(allocate_with(2), address);
      EXPECT_EQ(cache.send(address), 2U);
    });
    resets ? lose("cuDevicePrimaryCtxReset_v2", 0) : lose("cuMemFree_v2", address);
  }
}

TEST_P(EitherWay, ARegionThatIsFoundUnderTheLockIsCheckedToo) {
  const Address address = allocate_with(1);
  cache.key(address, 2 * kPage, PINWATCH_LOCAL_WRITE);
  lose("cuMemFree_v2", address);
  ASSERT_EQ(allocate_with(2), address);
  EXPECT_EQ(cache.send(address), 2U) << "with fewer rights, so that the table has no candidate";
}

TEST_P(EitherWay, ABufferThatIsReplacedWhileItIsRegisteredIsNotKept) {
  const Address address = allocate_with(1);
  cache.before_register = [&](const pinwatch_region&) {
    if (read_word(address) == 1) lose("cuMemFree_v2", address), allocate_with(2);
    return 0;
  };
  cache.key(address);
  EXPECT_EQ(cache.send(address), 2U);
}

TEST_P(EitherWay, ACallThatFreesNothingKeepsTheRegionsOfOtherBuffers) {
  const Address address = allocate();
  const uint32_t key = cache.key(address);
  use_primary_context();
  lose("cuDevicePrimaryCtxRelease_v2", 0);
  lose("cuModuleUnload", get("cuModuleLoadData", kModule));
  lose("cuMemFree_v2", allocate());
  EXPECT_EQ(cache.key(address), key);
}

TEST_P(EitherWay, AWatchGetsAnEvent) {
  const Address address = allocate();
  const Notifier notifier;
  ASSERT_EQ(pinwatch_watch(notifier, pointer_to(address + 8), 100, 7), 0);
  EXPECT_EQ(pinwatch_valid(notifier, 7), 1);
  const uint64_t generation = pinwatch_generation(notifier);
  lose("cuMemFree_v2", address);
  EXPECT_NE(pinwatch_generation(notifier), generation);
  EXPECT_EQ(pinwatch_valid(notifier, 7), 0);
  const pinwatch_event event = notifier.only_event();
  EXPECT_EQ((Range{event.start, event.end}), Range::clamped(address + 8, 100));
  EXPECT_EQ(event.causes, PINWATCH_FREED);
  EXPECT_EQ(event.sources, GetParam() ? PINWATCH_FROM_HOOK : PINWATCH_FROM_DRIVER);
}

TEST_P(EitherWay, ChunksOfTwoDomainsAreRegisteredInTheBackground) {
  Card first;
  Card second;
  const pinwatch_cache_options options = gpu_options();
  const pinwatch_chunk_options chunks{sizeof(chunks), kBlock, 2};
  pinwatch_cache* both = nullptr;
  ASSERT_EQ(pinwatch_cache_open_empty(&options, &chunks, &both), 0);
  for (Card* card : {&first, &second}) {
    const pinwatch_backend backend = card->backend();
    ASSERT_GE(pinwatch_add_domain(both, &backend), 0);
  }
  const Address address = map_blocks(3);
  for (uint32_t round = 1; round <= 2; ++round) {
    for (size_t block = 0; block < 3; ++block) write_word(address + block * kBlock, round);
    ASSERT_EQ(pinwatch_start_acquire(both, pointer_to(address), 3 * kBlock, 0, 3, nullptr, 0), 0);
    pinwatch_completion done;
    ASSERT_TRUE(eventually([&] { return pinwatch_read_completions(both, &done, 1) == 1; }));
    ASSERT_EQ(done.status, 0);
    for (const pinwatch_piece* piece = &done.lease.first; piece != nullptr; piece = piece->next) {
      EXPECT_EQ(first.read(piece->keys[0].lkey, address_of(piece->address)), round);
      EXPECT_EQ(second.read(piece->keys[1].lkey, address_of(piece->address)), round);
      EXPECT_GE(second.shown(piece->keys[1].lkey).dmabuf_fd, 0) << "our threads have no context";
    }
    pinwatch_release(&done.lease.lease);
    lose("cuMemUnmap", address + kBlock, kBlock);
    map_at(address + kBlock, create());
  }
  EXPECT_EQ(stats_of(both).registrations, 8U);
  EXPECT_EQ(pinwatch_cache_close(both), 0);
}

TEST_P(EitherWay, ThreadsThatTakeEachOthersAddressesSendTheirOwnWords) {
  const auto work = [&](uint32_t word) {
    use_primary_context();
    for (const uint32_t last = word + 300; word < last; ++word) {
      const size_t bytes = word % 3 == 0 ? 256 : kBlock;
      const Address address = word % 5 == 0 ? allocate_from_pool(bytes) : allocate(bytes);
      write_word(address, word);
      for (int use = 0; use < 3; ++use) ASSERT_EQ(cache.send(address), word);
      if (word % 7 == 0) lose("cuMemPoolTrimTo", 3, 0);
      if (word % 11 == 0) std::ignore = dlsym(dlopen("libm.so.6", RTLD_LAZY), "cos");
      lose(word % 2 == 0 ? "cuMemFree_v2" : "cuMemFreeAsync", address, 0);
      run("cuCtxSynchronize");
    }
  };
  {
    const std::array threads{std::jthread(work, 1000), std::jthread(work, 2000),
                             std::jthread(work, 3000)};
  }
  EXPECT_GT(cache.stats().hits, cache.stats().misses);
}

using Interception = OnTheFake;

TEST_F(Interception, MemoryCanBeAllocatedAgainAsSoonAsItsFreeHasReturned) {
  GpuCache cache;
  cache.before_deregister = [] { sys::sleep_for(5 * sys::kMillisecond); };
  for (int round = 0; round < 5; ++round) {
    const Address address = allocate(free_bytes());
    cache.key(address), cache.key(address);
    run("cuMemFree_v2", address);
  }
  EXPECT_EQ(cache.stats().hits, 5U);
}

TEST_F(Interception, AFreeReturnsAlthoughItsCallerHoldsTheBackendsLock) {
  GpuCache cache;
  std::mutex mutex;
  cache.before_deregister = [&] { const std::lock_guard guard(mutex); };
  const Address address = allocate();
  cache.key(address);
  {
    const std::lock_guard guard(mutex);
    run("cuMemFree_v2", address);
    EXPECT_EQ(cache.live(), 1U);
  }
  EXPECT_EQ(pinwatch_fence(cache), 0);
}

TEST_F(Interception, ACallKeepsItsResultAndErrno) {
  GpuCache cache;
  const Address address = allocate();
  cache.key(address);
  const auto free_it = reinterpret_cast<int (*)(Address)>(dlsym(driver(), "cuMemFree_v2"));
  errno = EDOM;
  EXPECT_EQ(free_it(address + 1), kInvalidValue);
  EXPECT_EQ(free_it(0), kInvalidValue);
  EXPECT_EQ(free_it(address), kSuccess);
  EXPECT_EQ(errno, EDOM);
}

TEST_F(Interception, AHitIsRightAfterAFreeThatNothingHintedAt) {
  GpuCache cache;
  const Address address = allocate_with(1);
  cache.key(address), cache.key(address);
  call_unseen("cuMemFree_v2", address);
  ASSERT_EQ(allocate_with(2), address);
  ASSERT_TRUE(is_intercepted());
  EXPECT_EQ(cache.send(address), 2U);
  EXPECT_FALSE(is_intercepted());
}

TEST_F(Interception, SeesTheCallsOfAPluginThatIsLoadedBesideOtherThreads) {
  GpuCache cache;
  const Address address = allocate();
  cache.key(address);
  std::thread([&] {
    EXPECT_EQ(call_in(dlopen(LINKED_PLUGIN, RTLD_LAZY), "call_linked", "cuMemFree_v2", address, 0),
              kSuccess);
  }).join();
  EXPECT_EQ(cache.live(), 0U);
  EXPECT_TRUE(is_intercepted());
}

TEST_F(Interception, AHitIsRightAfterAFreeThatWasQueuedUnseen) {
  GpuCache cache;
  const Address address = allocate_with(1);
  call_unseen("cuMemFreeAsync", address, 0);
  cache.key(address);
  run("cuCtxSynchronize");
  ASSERT_EQ(allocate_with(2), address);
  EXPECT_EQ(cache.send(address), 2U);
}

TEST_F(Interception, OutlastsALookUpThatFindsNothing) {
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "cuMemFree_v9"), nullptr);
  EXPECT_EQ(dlsym(RTLD_NEXT, "cuMemFree_v9"), nullptr);
  EXPECT_TRUE(is_intercepted());
}

TEST_F(Interception, AReleaseOfTheContextAsksNothingWhileAnotherReferenceIsKnown) {
  GpuCache cache;
  const Address address = allocate();
  cache.key(address);
  use_primary_context();
  EXPECT_EQ(driver_calls_of([] { run("cuDevicePrimaryCtxRelease_v2", 0); }), 1U);
  run("cuDevicePrimaryCtxRelease_v2", 0);
  EXPECT_EQ(cache.live(), 0U);
}

TEST_F(Interception, SeesAPluginThatBindsToTheDriverFirst) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers refuse RTLD_DEEPBIND";
  GpuCache cache;
  const Address address = allocate();
  cache.key(address);
  call_in(dlopen(LINKED_PLUGIN, RTLD_NOW | RTLD_DEEPBIND), "call_linked", "cuMemFree_v2", address,
          0);
  EXPECT_EQ(cache.live(), 0U);
  EXPECT_TRUE(is_intercepted());
}

TEST_F(Interception, AChildOfAForkCachesHostMemoryAndFindsNoGpuRegion) {
  GpuCache cache;
  const Address address = allocate();
  const uint32_t key = cache.key(address);
  const Pages pages(1);
  in_child([&] {
    EXPECT_EQ(cache.key(address_of(pages.at())), cache.key(address_of(pages.at())));
    EXPECT_NE(cache.key(address), key);
  });
  EXPECT_EQ(cache.key(address), key);
}

using Registration = OnTheFake;

TEST_F(Registration, ABackendIsToldTheKindTheDeviceAndADmaBufThatIsThenClosed) {
  GpuCache cache;
  get("cuCtxCreate_v2", 0, 1);
  allocate(256);
  const Address address = allocate(256);
  cache.key(allocate());
  const size_t descriptors = count_entries("/proc/self/fd");
  const Lease lease(cache, pointer_to(address), 100);
  const pinwatch_region shown = cache.shown(lease->lkey);
  EXPECT_EQ(extent_of(shown), Range::clamped(address, 256));
  EXPECT_EQ(shown.memory, PINWATCH_MEMORY_CUDA);
  EXPECT_EQ(shown.device, 1);
  EXPECT_GE(shown.dmabuf_fd, 0);
  EXPECT_EQ(shown.dmabuf_offset, 512U);
  EXPECT_EQ(lease->memory, PINWATCH_MEMORY_CUDA);
  EXPECT_EQ(lease->dmabuf_fd, -1);
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);

  const Pages pages(1);
  const pinwatch_region on_host = cache.shown(cache.key(address_of(pages.at())));
  EXPECT_EQ(on_host.memory, PINWATCH_MEMORY_HOST);
  EXPECT_EQ(on_host.dmabuf_fd, -1);
}

TEST_F(Registration, HasNoDmaBufForAWindowOrAcrossAllocations) {
  GpuCache cache;
  const Address address = allocate();
  ASSERT_EQ(allocate(), address + kBlock);
  EXPECT_EQ(cache.shown(cache.key(address, 4, PINWATCH_WINDOW_BIND)).dmabuf_fd, -1);
  EXPECT_EQ(cache.shown(cache.key(address, 2 * kBlock)).dmabuf_fd, -1);
}

TEST_F(Registration, DoesNotSpoilACapture) {
  GpuCache cache;
  const Address address = allocate();
  EXPECT_NO_THROW(capture(get("cuStreamCreate", 0), [&] { cache.key(address); }));
}

TEST_F(Registration, ManagedMemoryIsPagedOnDemandOrNotCached) {
  const Address address = get("cuMemAllocManaged", kBlock, 1);
  for (const bool has_odp : {false, true}) {
    GpuCache cache;
    cache.has_odp = has_odp;
    const Lease lease(cache, pointer_to(address), kBlock);
    EXPECT_EQ(lease->kind, has_odp ? PINWATCH_KIND_ODP : PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(lease->memory, PINWATCH_MEMORY_CUDA_MANAGED);
    EXPECT_EQ(cache.shown(lease->lkey).dmabuf_fd, -1);
    EXPECT_EQ(cache.key(address) == lease->lkey, has_odp);
    EXPECT_EQ(Lease(cache, pointer_to(allocate()), 4)->kind, PINWATCH_KIND_PINNED);
  }
}

TEST_F(Registration, ARangeThatLeavesItsBufferIsLeftToTheBackendAndNotCached) {
  GpuCache cache;
  const Lease rounded(cache, pointer_to(allocate(256)), kPage);
  EXPECT_EQ(rounded->kind, PINWATCH_KIND_UNCACHED);
  EXPECT_EQ(rounded->memory, PINWATCH_MEMORY_CUDA);
  EXPECT_EQ(acquire_error(cache, allocate(), SIZE_MAX / 2), -EFAULT);
}

TEST_F(Registration, ACallersInvalidationReachesIt) {
  GpuCache cache;
  const Address address = allocate();
  const uint32_t key = cache.key(address);
  EXPECT_EQ(pinwatch_invalidate(cache, pointer_to(address), 1), 0);
  EXPECT_NE(cache.key(address), key);
}

TEST_F(Registration, VerbsUsesADmaBufWhereTheDriverAndTheCardHaveItAndElsePeerMemory) {
  static ibv_pd* const domain = pinning_verbs::open_domain();
  pinning_verbs::use_gpu();
  pinwatch_cache* cache = nullptr;
  ASSERT_EQ(pinwatch_cache_open_verbs(domain, nullptr, &cache), 0);
  allocate(256);
  for (const int has : {7, 6, 5, 3, 1}) {
    fake().has_dmabuf = (has & 1) != 0;
    pinning_verbs::allow_dmabufs((has & 2) != 0);
    fake().has_peer_memory = (has & 4) != 0;
    const Address address = allocate_with(static_cast<uint32_t>(has), 256);
    if (has == 1) {
      EXPECT_EQ(acquire_error(cache, address, 4), -EFAULT);
      break;
    }
    const size_t before = pinning_verbs::counts().dmabuf_registrations;
    const Lease lease(cache, pointer_to(address), 4);
    EXPECT_EQ(pinning_verbs::read(pointer_to(address), 1, lease->lkey)[0], has);
    EXPECT_EQ(pinning_verbs::counts().dmabuf_registrations - before, (has & 3) == 3 ? 1U : 0U);
  }
  EXPECT_EQ(pinwatch_cache_close(cache), 0);
}

// This libibverbs claims ODP, and has no queue pairs that could move bytes.
TEST_F(Registration, VerbsDoesNotFallBackToOdpThatCannotBeTried) {
  static ibv_pd* const domain = pinning_verbs::open_domain();
  const Pages shared(1, MAP_SHARED | MAP_ANONYMOUS);
  for (const pinwatch_odp policy : {PINWATCH_ODP_FALLBACK, PINWATCH_ODP_PREFER}) {
    pinwatch_cache_options options = default_options();
    options.odp = policy;
    pinwatch_cache* cache = nullptr;
    ASSERT_EQ(pinwatch_cache_open_verbs(domain, &options, &cache), 0);
    EXPECT_EQ(Lease(cache, shared.at(), 1)->kind == PINWATCH_KIND_ODP,
              policy == PINWATCH_ODP_PREFER);
    EXPECT_EQ(pinwatch_cache_close(cache), 0);
  }
}

TEST_F(Registration, AGrantIsRevokedWithItsMemory) {
  GpuCache cache;
  pinwatch_pool* pool = nullptr;
  ASSERT_EQ(pinwatch_pool_open(cache, nullptr, &pool), 0);
  const Address address = allocate();
  const pinwatch_grant_request request{
      sizeof(request), pointer_to(address), 100, PINWATCH_REMOTE_WRITE, 0, nullptr, 0, 0};
  pinwatch_granted granted;
  ASSERT_EQ(pinwatch_grant(pool, &request, &granted), 0);
  EXPECT_EQ(cache.shown(granted.lkey).memory, PINWATCH_MEMORY_CUDA);
  run("cuMemFree_v2", allocate());
  EXPECT_EQ(cache.live(), 1U);
  run("cuMemFree_v2", address);
  EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
  EXPECT_EQ(pinwatch_pool_close(pool), 0);
}

TEST_F(Registration, LibfabricIsToldTheInterfaceAndTheDevice) {
  static fi_mr_attr asked;
  static fi_ops region_calls{};
  static fid_mr region{{FI_CLASS_MR, nullptr, &region_calls}, nullptr, 1};
  region_calls.close = [](fid*) { return 0; };
  fi_ops_mr domain_calls{};
  domain_calls.regattr = [](fid*, const fi_mr_attr* attributes, uint64_t, fid_mr** opened) {
    return asked = *attributes, *opened = &region, 0;
  };
  fid_domain domain{};
  domain.mr = &domain_calls;
  fi_domain_attr domain_attributes{};
  fi_fabric_attr fabric_attributes{};
  fi_info info{};
  info.domain_attr = &domain_attributes;
  info.fabric_attr = &fabric_attributes;
  pinwatch_cache* cache = nullptr;
  const int error = pinwatch_cache_open_libfabric(&domain, &info, nullptr, nullptr, &cache);
  if (error == -ELIBACC) GTEST_SKIP() << "this build has no libfabric backend";
  ASSERT_EQ(error, 0);
  get("cuCtxCreate_v2", 0, 1);
  EXPECT_EQ(acquire_error(cache, allocate(), 4), 0);
  EXPECT_EQ(asked.iface, FI_HMEM_CUDA);
  EXPECT_EQ(asked.device.cuda, 1);
  EXPECT_EQ(acquire_error(cache, address_of(Pages(1).at()), 4), 0);
  EXPECT_EQ(asked.iface, FI_HMEM_SYSTEM);
  EXPECT_EQ(pinwatch_cache_close(cache), 0);
}

using Limits = OnTheFake;

TEST_F(Limits, GpuBytesAndPinnedBytesEachEvictOnlyTheirOwn) {
  pinwatch_cache_options options = gpu_options();
  options.max_pinned_bytes = kPage;
  options.max_gpu_bytes = 2 * kBlock;
  GpuCache cache(options);
  const Pages pages(2);
  const uint32_t on_host = cache.key(address_of(pages.at()));
  const std::array buffers{allocate(), allocate(), allocate()};
  const std::array keys{cache.key(buffers[0], kBlock), cache.key(buffers[1], kBlock),
                        cache.key(buffers[2], kBlock)};
  EXPECT_EQ(cache.key(address_of(pages.at())), on_host);
  cache.key(address_of(pages.at(1)));
  EXPECT_EQ(cache.stats().gpu_bytes, 2 * kBlock);
  EXPECT_EQ(cache.stats().pinned_bytes, kPage);
  EXPECT_EQ(cache.key(buffers[1]), keys[1]);
  EXPECT_NE(cache.key(buffers[0], kBlock), keys[0]);

  const Address large = allocate(3 * kBlock);
  EXPECT_NE(cache.key(large, 3 * kBlock), cache.key(large, 3 * kBlock));
  EXPECT_EQ(cache.key(buffers[1]), keys[1]);
}

// As mlx5 does, this card gives a freed key to the next region of the same size.
TEST_F(Limits, TheQuarantinePinsNoHostMemoryAsLargeAsAGpuPool) {
  static std::mutex mutex;
  static std::map<size_t, std::vector<uint32_t>> free_keys;
  static uint32_t last_index = 0;
  static size_t largest_on_host = 0;
  const pinwatch_backend backend{sizeof(backend),
                                 nullptr,
                                 [](void*, pinwatch_region* region) {
                                   const std::lock_guard guard(mutex);
                                   if (region->memory == PINWATCH_MEMORY_HOST) {
                                     largest_on_host = std::max(largest_on_host, region->length);
                                   }
                                   std::vector<uint32_t>& keys = free_keys[region->length];
                                   if (keys.empty()) keys.push_back(++last_index << 8);
                                   region->rkey = keys.back();
                                   keys.pop_back();
                                   return 0;
                                 },
                                 [](void*, const pinwatch_region* region) {
                                   const std::lock_guard guard(mutex);
                                   free_keys[region->length].push_back(region->rkey);
                                   return 0;
                                 },
                                 nullptr,
                                 nullptr,
                                 0};
  constexpr sys::Nanos kQuarantine = 300 * sys::kMillisecond;
  pinwatch_cache_options options = gpu_options();
  options.max_pinned_bytes = 4 * kMiB;
  options.quarantine_ms = kQuarantine / sys::kMillisecond;
  pinwatch_cache* cache = nullptr;
  ASSERT_EQ(pinwatch_cache_open(&backend, &options, &cache), 0);
  std::map<uint32_t, sys::Nanos> ended_after;
  for (const size_t bytes : {kBlock, kBlock, kBlock, 64 * kMiB, 64 * kMiB, 64 * kMiB}) {
    const Address pool = allocate(bytes);
    const uint32_t key = Lease(cache, pointer_to(pool), bytes, PINWATCH_REMOTE_WRITE)->rkey;
    const sys::Nanos now = sys::now();
    EXPECT_TRUE(!ended_after.contains(key) || now - ended_after[key] >= kQuarantine);
    ended_after[key] = now;
    run("cuMemFree_v2", pool);
  }
  EXPECT_EQ(pinwatch_cache_close(cache), 0);
  EXPECT_LE(largest_on_host, options.max_pinned_bytes);
}

TEST_F(Limits, GpuBytesDoNotCountAgainstMemlock) {
  ASSERT_TRUE(set_memlock(kMiB));
  GpuCache cache;
  const Address address = allocate(64 * kMiB);
  EXPECT_EQ(cache.key(address, 64 * kMiB), cache.key(address, 64 * kMiB));
  EXPECT_EQ(cache.stats().pinned_bytes, 0U);
}

TEST_F(Limits, AFullBarEvictsIdleGpuRegionsOfAllCachesAndNoOthers) {
  fake().bar_bytes = 2 * kBlock;
  for (const bool has_dmabuf : {false, true}) {
    fake().has_dmabuf = has_dmabuf;
    GpuCache one;
    GpuCache other;
    const Pages pages(1);
    const uint32_t on_host = one.key(address_of(pages.at()));
    one.key(allocate(2 * kBlock), 2 * kBlock);
    const Lease held(other, pointer_to(allocate(2 * kBlock)), 2 * kBlock);
    EXPECT_EQ(acquire_error(one, allocate(), kBlock), has_dmabuf ? -ENOMEM : -EFAULT);
    EXPECT_EQ(one.key(address_of(pages.at())), on_host);
  }
}

}  // namespace
}  // namespace pinwatch::test::cuda
