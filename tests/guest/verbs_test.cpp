// The cache on a real verbs device, between two queue pairs.
#include <malloc.h>

#include <vector>

#include "base/device_trials.h"
#include "tests/guest/device_test.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class VerbsCache : public DeviceTest {
 protected:
  void open(pinwatch_odp policy = PINWATCH_ODP_FALLBACK, uint64_t transports = 0) {
    auto options = default_options();
    options.odp = policy;
    options.odp_transports = transports;
    errno = -pinwatch_cache_open_verbs(device->domain(), &options, &cache);
    must(errno == 0, "pinwatch_cache_open_verbs");
  }
  void TearDown() override { EXPECT_EQ(cache != nullptr ? pinwatch_cache_close(cache) : 0, 0); }

  // In both directions, before and after a remap. Returns the kind of region that did it.
  uint32_t transfer_across_a_remap() {
    uint32_t kind = 0;
    for (const std::string_view message : {"before", "after!"}) {
      const Lease sink(cache, pages.at(), pages.bytes(), PINWATCH_REMOTE_WRITE);
      EXPECT_EQ(device->write_as_peer(pages.at(), sink->rkey, message), IBV_WC_SUCCESS);
      EXPECT_EQ(std::string_view(pages.at(), message.size()), message);
      const Lease source(cache, pages.at(), pages.bytes());
      EXPECT_TRUE(arrives(*device, pages.at(), pages.bytes(), source->lkey));
      kind = sink->kind;
      munmap(pages.at(), pages.bytes());
      map_again(pages.at(), pages.bytes());
    }
    return kind;
  }

  // Returns the address and the key that a peer was given for a block that is now freed.
  std::pair<uintptr_t, uint32_t> expose_and_free(size_t bytes) {
    mallopt(M_MMAP_THRESHOLD, 128 * kKiB);
    void* block = std::malloc(bytes);
    const std::pair exposed(address_of(block),
                            Lease(cache, block, bytes, PINWATCH_REMOTE_WRITE)->rkey);
    EXPECT_EQ(device->write_as_peer(block, exposed.second, "live"), IBV_WC_SUCCESS);
    std::free(block);
    EXPECT_FALSE(is_mapped(pointer_to(exposed.first + bytes / 2)));
    return exposed;
  }

  Pages pages{8};
  pinwatch_cache* cache = nullptr;
};

TEST_F(VerbsCache, WithoutPinwatchAWriteAfterARemapSucceedsAndNeverArrives) {
  const loopback::Owned<ibv_mr> region(ibv_reg_mr(device->domain(), pages.at(), kPage,
                                                  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE),
                                       ibv_dereg_mr);
  munmap(pages.at(), kPage);
  map_again(pages.at(), kPage);
  EXPECT_EQ(device->write_as_peer(pages.at(), region->rkey, "x"), IBV_WC_SUCCESS);
  EXPECT_EQ(*pages.at(), 0);
}

TEST_F(VerbsCache, TheSecondTransferArrivesInTheNewPages) {
  open();
  EXPECT_EQ(transfer_across_a_remap(), PINWATCH_KIND_PINNED);
}

TEST_F(VerbsCache, AnOldKeyFailsAfterTheLastReleaseOfAnOwnedRegion) {
  open();
  const pinwatch_acquire_options owned = with_flags(PINWATCH_WHILE_LEASED);
  Lease whole(cache, pages.at(), pages.bytes(), PINWATCH_REMOTE_WRITE, owned);
  Lease part(cache, pages.at(1), kPage, 0, owned);
  const uint32_t rkey = whole->rkey;
  EXPECT_TRUE(arrives(*device, pages.at(1), kPage, part->lkey));
  whole.release();
  EXPECT_EQ(device->write_as_peer(pages.at(), rkey, "early"), IBV_WC_SUCCESS);
  part.release();
  EXPECT_EQ(device->write_as_peer(pages.at(), rkey, "late!"), IBV_WC_REM_ACCESS_ERR);
  EXPECT_STREQ(pages.at(), "early");
  EXPECT_EQ(stats_of(cache).registrations, 1U);
}

TEST_F(VerbsCache, AWriteAfterAPlainReleaseStillArrives) {
  open();
  const uint32_t rkey = Lease(cache, pages.at(), kPage, PINWATCH_REMOTE_WRITE)->rkey;
  EXPECT_EQ(device->write_as_peer(pages.at(), rkey, "late!"), IBV_WC_SUCCESS);
  EXPECT_STREQ(pages.at(), "late!");
}

TEST_F(VerbsCache, ACallersDmaBufThatIsRefusedIsNotReplacedByTheAddress) {
  open();
  pinwatch_acquire_options options = with_flags(PINWATCH_WHILE_LEASED | PINWATCH_DMABUF);
  options.dmabuf_fd = STDERR_FILENO;
  pinwatch_lease lease;
  EXPECT_LT(pinwatch_acquire_ex(cache, pages.at(), kPage, 0, &options, &lease), 0);
  EXPECT_EQ(stats_of(cache).registrations, 0U);
}

TEST_F(VerbsCache, AnOldKeyFailsAfterFreeAndFence) {
  open();
  const auto [address, rkey] = expose_and_free(4 * kMiB);
  ASSERT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(device->write_as_peer(pointer_to(address), rkey, "late"), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(VerbsCache, AnOldKeyFailsAfterAHalfSizeBlockTookTheAddress) {
  open();
  const auto [address, rkey] = expose_and_free(4 * kMiB);
  // A gap that was too small for the whole block may take a half first.
  std::vector<std::unique_ptr<char, void (*)(void*)>> halves;
  char* half = nullptr;
  while (!Range::clamped(address, 4 * kMiB).contains(Range::clamped(address_of(half), 4))) {
    ASSERT_LT(halves.size(), 16U) << "no block took the address";
    half = halves.emplace_back(static_cast<char*>(std::calloc(1, 2 * kMiB)), std::free).get();
  }
  ASSERT_EQ(pinwatch_fence(cache), 0);
  EXPECT_EQ(device->write_as_peer(half, rkey, "late"), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(*half, 0);
}

TEST_F(VerbsCache, TheOdpTrialPassesOnPinnedPages) {
  EXPECT_EQ(device_trials::odp(device->domain()->context->device, 0),
            device_trials::Result::kPassed);
}

TEST_F(VerbsCache, ItFallsBackToOdpOnlyWhereUnalignedBytesArrive) {
  const Pages shared(4, MAP_SHARED | MAP_ANONYMOUS);
  char* const start = shared.at() + 100;
  constexpr size_t kBytes = 10000;
  std::generate_n(start, kBytes, [next = 0]() mutable { return static_cast<char>(next++ % 251); });
  const auto arrives_by = [&](uint32_t key) {
    return device->send(start, kBytes, key) == std::string_view(start, kBytes);
  };
  const bool odp_works =
      device->has_odp() &&
      arrives_by(device->register_buffer(shared.at(), shared.bytes(), IBV_ACCESS_ON_DEMAND)->lkey);
  open();
  const Lease lease(cache, start, kBytes);
  EXPECT_TRUE(arrives_by(lease->lkey));
  if ((pinwatch_features() & PINWATCH_HAS_MODULE) == 0) {
    EXPECT_EQ(lease->kind, odp_works ? PINWATCH_KIND_ODP : PINWATCH_KIND_UNCACHED);
  }
}

// The caller's own backend is taken at its word. Soft-RoCE's ODP is right for these whole pages.
TEST_F(VerbsCache, WithNoSourceItPagesOnDemandOrDoesNotCache) {
  with_sources("none", [&] {
    device.release();  // NOLINT(bugprone-unused-return-value): the parent's
    device = loopback::Verbs::open();
    const pinwatch_backend backend{
        sizeof(backend),
        device.get(),
        [](void* verbs, pinwatch_region* region) {
          const unsigned paging = region->kind == PINWATCH_KIND_ODP ? IBV_ACCESS_ON_DEMAND : 0;
          ibv_mr* const made =
              static_cast<loopback::Verbs*>(verbs)
                  ->register_buffer(region->address, region->length, region->access | paging)
                  .release();
          region->lkey = made->lkey;
          region->rkey = made->rkey;
          region->handle = made;
          return 0;
        },
        [](void*, const pinwatch_region* region) {
          return -ibv_dereg_mr(static_cast<ibv_mr*>(region->handle));
        },
        [](void* verbs, uint32_t) {
          return static_cast<loopback::Verbs*>(verbs)->has_odp() ? 1 : 0;
        },
        nullptr,
        0};
    ASSERT_EQ(pinwatch_cache_open(&backend, nullptr, &cache), 0);
    const bool paged = device->has_odp();
    EXPECT_EQ(transfer_across_a_remap(), paged ? PINWATCH_KIND_ODP : PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(stats_of(cache).hits, paged ? 2U : 0U);
    EXPECT_EQ(stats_of(cache).regions, paged ? 2U : 0U);
  });
}

TEST_F(VerbsCache, ReadOnlyMemoryIsSentButNotWritten) {
  open(PINWATCH_ODP_OFF);
  std::strcpy(pages.at(), "text");
  ASSERT_EQ(mprotect(pages.at(), kPage, PROT_READ), 0);
  EXPECT_EQ(device->send(pages.at(), 4, Lease(cache, pages.at(), 4)->lkey), "text");
  pinwatch_lease lease;
  EXPECT_EQ(pinwatch_acquire(cache, pages.at(), 4, PINWATCH_LOCAL_WRITE, &lease), -EFAULT);
}

// With ibv_fork_init, deregistering undoes MADV_DONTFORK on whatever has the address by then.
TEST_F(VerbsCache, ALateDeregistrationLeavesTheNewOwnerUnharmedByFork) {
  open();
  Lease old(cache, pages.at(), pages.bytes(), PINWATCH_REMOTE_WRITE);
  munmap(pages.at(), pages.bytes());
  map_again(pages.at(), pages.bytes());
  const Lease current(cache, pages.at(), pages.bytes(), PINWATCH_REMOTE_WRITE);
  old.release();
  ASSERT_EQ(pinwatch_fence(cache), 0);
  const pid_t child = fork();
  if (child == 0) _exit(pause());
  EXPECT_TRUE(arrives(*device, pages.at(), pages.bytes(), current->lkey));
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

// The lease stays held throughout, so it is the paging that refuses, and no deregistration.
class VerbsOdp : public VerbsCache {
 protected:
  void SetUp() override {
    VerbsCache::SetUp();
    if (IsSkipped()) return;
    if (!device->has_odp()) GTEST_SKIP() << "this device has no on-demand paging";
    open(PINWATCH_ODP_PREFER);
    lease.emplace(cache, pages.at(), pages.bytes(), PINWATCH_REMOTE_WRITE);
    ASSERT_EQ((*lease)->kind, PINWATCH_KIND_ODP);
    ASSERT_EQ(write(0), IBV_WC_SUCCESS);
    ASSERT_EQ(write(4), IBV_WC_SUCCESS);
    ASSERT_EQ(*pages.at(4), 'x');
  }
  void TearDown() override {
    lease.reset();
    VerbsCache::TearDown();
  }

  ibv_wc_status write(size_t page) {
    return device->write_as_peer(pages.at(page), (*lease)->rkey, "x");
  }

  std::optional<Lease> lease;
};

TEST_F(VerbsOdp, AWriteToUnmappedPagesFails) {
  munmap(pages.at(), pages.bytes());
  EXPECT_EQ(write(0), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(VerbsOdp, AWriteToTheMissingHalfFails) {
  munmap(pages.at(), pages.bytes());
  map_again(pages.at(), pages.bytes() / 2);
  EXPECT_EQ(write(0), IBV_WC_SUCCESS);
  EXPECT_EQ(write(4), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(VerbsOdp, AWriteToReadOnlyPagesFails) {
  *pages.at() = 0;
  ASSERT_EQ(mprotect(pages.at(), pages.bytes(), PROT_READ), 0);
  EXPECT_EQ(write(0), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(*pages.at(), 0);
}

TEST_F(VerbsOdp, ReadOnlyMemoryIsPagedForReadingAndRefusedForWriting) {
  const Pages other(1);
  *other.at() = 'x';
  ASSERT_EQ(mprotect(other.at(), kPage, PROT_READ), 0);
  const Lease source(cache, other.at(), 1);
  EXPECT_EQ(source->kind, PINWATCH_KIND_ODP);
  EXPECT_EQ(device->send(other.at(), 1, source->lkey), "x");
  pinwatch_lease refused;
  EXPECT_EQ(pinwatch_acquire(cache, other.at(), 1, PINWATCH_REMOTE_WRITE, &refused), -EFAULT);
}

TEST_F(VerbsOdp, ATransportWithoutItGetsPinnedPages) {
  lease.reset();
  ASSERT_EQ(pinwatch_cache_close(cache), 0);
  open(PINWATCH_ODP_PREFER, PINWATCH_TRANSPORT_RC | PINWATCH_TRANSPORT_UC);
  EXPECT_EQ(Lease(cache, pages.at(), 1)->kind, PINWATCH_KIND_PINNED);
}

}  // namespace
}  // namespace pinwatch::test
