// A request for several domains fails at each of its steps in turn. The cache is linked in, so the
// test sees the registry's watches, and can make the cache's allocations fail.
#include <deque>

#include "notifier/registry.h"
#include "tests/engines/rig.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace {

std::atomic<int> allocations_left{-1};  // until one fails

bool allocation_fails() { return allocations_left-- == 0; }

}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads): the memory is that of the usual operators
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return allocation_fails() ? nullptr : operator new(bytes);
}
void* operator new[](size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return allocation_fails() ? nullptr : operator new[](bytes);
}
// NOLINTEND(misc-new-delete-overloads)

namespace pinwatch::test {
namespace {

bool has_a_watch(Range pages) {
  const std::lock_guard guard(notifier::registry);
  return notifier::registry.watches().first(pages) != nullptr;
}

struct Way {
  size_t chunks;
  bool in_background;
  bool is_cached_for_domain_0;
};

// Domains 0 and 2 pin real pages, and 1 and 3 are simulated, so that they can be made to fail.
class FailedRequests : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_IO_URING();
    rings.resize(2);
    for (loopback::IoUring& ring : rings) {
      ASSERT_GE(pinwatch_add_domain_io_uring(rig, ring.descriptor()), 0);
      ASSERT_GE(rig.add(), 0);
    }
    if (way.is_cached_for_domain_0) {
      ASSERT_EQ(Held(rig, pool.at(), pool.bytes(), 1).status, 0);
    }
  }

  int request() {
    if (!way.in_background) return Held(rig, pool.at(), pool.bytes()).status;
    const int error = rig.start(pool.at(), pool.bytes());
    return error != 0 ? error : Held(rig).status;
  }

  // A cached chunk keeps the keys that it got before another chunk failed, but has all or none.
  void expect_nothing_half_done() {
    ASSERT_EQ(pinwatch_fence(rig), 0);
    const size_t cached = way.is_cached_for_domain_0 ? way.chunks : 0;
    size_t whole = 0;
    for (size_t chunk = 0; chunk < way.chunks; ++chunk) {
      const auto has = [&](uint64_t domains) {
        return Held(rig, pool.at(chunk), kChunk, domains, PINWATCH_LOOKUP_ONLY).status == 0;
      };
      EXPECT_EQ(has(0b0001), cached != 0);
      EXPECT_TRUE(has(0b0010) == has(kAll) && has(0b0100) == has(kAll) && has(0b1000) == has(kAll));
      whole += has(kAll) ? 1 : 0;
    }
    EXPECT_LT(whole, std::max<size_t>(cached, 1));
    EXPECT_TRUE(eventually([&] { return rig.live() == Counts{whole, whole}; }));
    EXPECT_EQ(pinned_bytes_of(rings[0]), cached * kChunk);
    EXPECT_EQ(pinned_bytes_of(rings[1]), whole * kChunk);
    const pinwatch_stats stats = rig.stats();
    EXPECT_EQ(stats.regions, cached);
    EXPECT_EQ(stats.registrations - stats.deregistrations, cached + 3 * whole);
    EXPECT_EQ(stats.pinned_bytes, stats.idle_pinned_bytes);
    EXPECT_EQ(is_watched(), cached != 0);
  }

  void start_afresh() {
    ASSERT_EQ(pinwatch_flush(rig), 0);
    ASSERT_FALSE(is_watched());
    ASSERT_EQ(rig.stats().pinned_bytes, 0U);
    if (way.is_cached_for_domain_0) {
      ASSERT_EQ(Held(rig, pool.at(), pool.bytes(), 1).status, 0);
    }
  }

  [[nodiscard]] bool is_watched() const { return has_a_watch(pool.range()); }

  const Way way = GetParam();
  std::deque<loopback::IoUring> rings;
  Rig rig{0};
  const Chunks pool{way.chunks};
};

TEST_P(FailedRequests, ACardRefusesEachChunkAndTheRollbackMayFailToo) {
  for (const bool rollback_fails : {false, true}) {
    for (size_t step = 0; step < 2 * way.chunks; ++step) {
      SCOPED_TRACE(step);
      FakeDevice& card = rig.cards[step % 2];
      std::atomic<bool> is_broken = rollback_fails;
      card.before_register = [&](auto& region) {
        return region.address == pool.at(step / 2) ? -EIO : 0;
      };
      rig.cards[0].before_deregister = [&](auto&) { return is_broken ? -EBUSY : 0; };
      ASSERT_EQ(request(), -EIO);
      is_broken = false;
      expect_nothing_half_done();
      card.before_register = nullptr;
      ASSERT_EQ(request(), 0);
      start_afresh();
    }
  }
}

TEST_P(FailedRequests, TheKernelRefusesToPinEachChunk) {
  for (size_t chunk = 0; chunk < way.chunks; ++chunk) {
    mprotect(pool.at(chunk), kPage, PROT_READ);  // io_uring pins only what it can write
    ASSERT_EQ(request(), -EFAULT);
    expect_nothing_half_done();
    mprotect(pool.at(chunk), kPage, kReadWrite);
    start_afresh();  // the next chunk may have got its keys before this one failed
  }
}

TEST_P(FailedRequests, EachAllocationFails) {
  int step = 0;
  for (;; ++step) {
    allocations_left = step;
    const int error = request();
    if (allocations_left.exchange(-1) >= 0) {
      ASSERT_EQ(error, 0);
      break;
    }
    ASSERT_EQ(error, -ENOMEM);
    expect_nothing_half_done();
  }
  EXPECT_EQ(step, way.in_background ? 3 : (way.chunks > 1 ? 2 : 0));
}

INSTANTIATE_TEST_SUITE_P(Each, FailedRequests,
                         testing::Values(Way{1, false, false}, Way{1, false, true},
                                         Way{1, true, false}, Way{1, true, true},
                                         Way{3, false, false}, Way{3, false, true},
                                         Way{3, true, false}, Way{3, true, true}));

TEST(FailedRequest, WithNoThreadToBeHadOnlyTheBackgroundFails) {
  in_child([] {
    Rig rig(2);
    const Chunks pool(3);
    refuse(SYS_clone3, EAGAIN);
    refuse(SYS_clone, EAGAIN);
    EXPECT_EQ(rig.start(pool.at(), pool.bytes()), -EAGAIN);
    EXPECT_EQ(pinwatch_fence(rig), 0);
    EXPECT_FALSE(has_a_watch(pool.range()));
    EXPECT_EQ(Held(rig, pool.at(), pool.bytes()).pieces().size(), 3U);
  });
}

}  // namespace
}  // namespace pinwatch::test
