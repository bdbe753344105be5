// No key is given out twice within the quarantine.
#include <unordered_map>

#include "tests/grants/rig.h"

namespace pinwatch::test {
namespace {

// The time of a key's end is taken before it, so that no delay here can make a repeat look early.
class KeyLog {
 public:
  explicit KeyLog(sys::Nanos quarantine = 10 * sys::kSecond) : quarantine_(quarantine) {}

  // Call it before the key is revoked or its region retired.
  testing::AssertionResult is_fresh(uint32_t key) {
    const sys::Nanos now = sys::now();
    const auto [entry, is_new] = last_seen_.try_emplace(key, now);
    repeats += is_new ? 0 : 1;
    if (is_new || now - std::exchange(entry->second, now) >= quarantine_) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "key " << key << " came again too soon";
  }

  size_t repeats = 0;

 private:
  sys::Nanos quarantine_;
  std::unordered_map<uint32_t, sys::Nanos> last_seen_;
};

class Windows : public Everywhere {};

TEST_P(Windows, AMillionRoundsRepeatNoKeyBatchTheirFencesAndRegisterOnce) {
  // A million take a minute on an emulated machine, so there only the best method has them.
  const bool slow =
      kSanitized || (GetParam().real && GetParam().method == PINWATCH_METHOD_WINDOW_1);
  const uint64_t rounds = slow ? 32000 : 1000000;
  constexpr size_t kAtOnce = 16;
  open();
  KeyLog log;
  const pinwatch_grant_request request = request_for(pages.at(), pages.bytes());
  std::array<pinwatch_granted, kAtOnce> grants{};
  uint64_t chains_that_fence = 0;
  for (uint64_t done = 0; done < rounds; done += kAtOnce) {
    // The chains are joined, so that an emulated machine has one system call for all.
    pinwatch_chain joined{};
    for (pinwatch_granted& granted : grants) {
      ASSERT_EQ(pinwatch_grant(pool, &request, &granted), 0);
      ASSERT_TRUE(log.is_fresh(granted.rkey));
      chains_that_fence += granted.chain.count > 1 ? 1 : 0;
      (joined.last != nullptr ? joined.last->next : joined.first) = granted.chain.first;
      joined.last = granted.chain.last;
      ++outstanding;
    }
    post(joined);
    ASSERT_TRUE(drain());
    for (const pinwatch_granted& granted : grants) ASSERT_EQ(pinwatch_revoke(pool, granted.id), 0);
  }
  const pinwatch_pool_counters end = counts();
  // On libibverbs each close is a fence of its own.
  const uint64_t fences = GetParam().real ? chains_that_fence + end.windows_closed
                                          : static_cast<StrictDevice&>(*fabric).syncs.load();
  std::printf("%lu revokes, %lu device fences, %lu windows, %zu keys used again\n", end.revokes,
              fences, end.windows_opened, log.repeats);
  EXPECT_EQ(end.revokes, rounds);
  EXPECT_LE(32 * fences, rounds);
  EXPECT_EQ(fabric->registrations(), 1U);
  EXPECT_TRUE(works(pages.at(), grant(request).rkey));
}

TEST_P(Windows, AKeysSequenceSurvivesAFence) {
  open();
  KeyLog log;
  const uint32_t index = [&] {
    const pinwatch_granted first = grant(pages.at());
    pinwatch_revoke(pool, first.id);
    fence_by_completion(first.id);
    return first.rkey >> 8;
  }();
  for (int round = 0; round < 600; ++round) {
    const pinwatch_granted granted = grant(pages.at());
    ASSERT_TRUE(log.is_fresh(granted.rkey));
    ASSERT_TRUE(round >= 100 || granted.rkey >> 8 == index);
    pinwatch_revoke(pool, granted.id);
    if (round < 300) {
      fence_by_completion(granted.id);
    } else {
      ASSERT_EQ(pinwatch_fence_grant(pool, granted.id), 0);
    }
  }
}

ON_EVERY_DEVICE(Windows, PINWATCH_METHOD_WINDOW_2, PINWATCH_METHOD_WINDOW_1);

// The simulated driver reuses a key at once, which Soft-RoCE never does.
class Quarantine : public Rig {
 protected:
  // Registers with remote rights, and deregisters. Returns the key, or the error.
  int64_t cached_key() {
    pinwatch_lease lease;
    const int error = pinwatch_acquire(cache, pages.at(), 1, PINWATCH_REMOTE_WRITE, &lease);
    const int64_t result = error != 0 ? error : int64_t{lease.region->rkey};
    pinwatch_release(&lease);
    pinwatch_invalidate(cache, pages.at(), 1);
    EXPECT_EQ(pinwatch_fence(cache), 0);
    return result;
  }
};

TEST_F(Quarantine, WithoutOneTheDriverRepeatsItsKey) {
  simulate();
  cache_options.quarantine_ms = UINT64_MAX;
  open_cache();
  EXPECT_EQ(cached_key(), cached_key());
}

TEST_F(Quarantine, CachedRegionsHaveIt) {
  simulate();
  open_cache();
  KeyLog log;
  const auto first = static_cast<uint32_t>(cached_key());
  ASSERT_TRUE(log.is_fresh(first));
  for (int round = 0; round < 100; ++round) {
    ASSERT_TRUE(log.is_fresh(static_cast<uint32_t>(cached_key())));
  }
  EXPECT_EQ(stats_of(cache).repeated_keys, 1U);  // the trials caught all the others
  EXPECT_EQ(stats_of(cache).parked_keys, 100U);
  const Lease current(cache, pages.at(), 1, PINWATCH_REMOTE_WRITE);
  EXPECT_TRUE(is_refused(pages.at(), first));
}

TEST_F(Quarantine, TheCountOfRepeatedKeysOutlastsTheirDomain) {
  simulate();
  open_cache();
  for (int round = 0; round < 2; ++round) cached_key();
  EXPECT_EQ(pinwatch_remove_domain(cache, 0), 0);
  EXPECT_EQ(stats_of(cache).repeated_keys, 1U);
}

TEST_F(Quarantine, ACacheThatIsOutOfKeysSaysSoAndRecovers) {
  simulate();
  cache_options.max_pinned_bytes = 64 * kPage;
  cache_options.quarantine_ms = 2000;
  open_cache();
  int64_t key = 0;
  for (int round = 0; round < 1000 && key >= 0; ++round) key = cached_key();
  EXPECT_EQ(key, -ENOKEY);
  EXPECT_TRUE(eventually([&] { return fabric->pinned_bytes() == 0; }));
  EXPECT_TRUE(eventually([&] { return cached_key() > 0; }));
}

TEST_F(Quarantine, GrantsWithARegistrationOfTheirOwnHaveIt) {
  simulate({.capabilities = 0});
  options.max_grants = 20;
  open();
  KeyLog log;
  for (int round = 0; round < 200; ++round) {
    const pinwatch_granted granted = grant(pages.at());
    ASSERT_TRUE(log.is_fresh(granted.rkey));
    ASSERT_EQ(pinwatch_revoke(pool, granted.id), 0);
    ASSERT_LT(counts().dirty, 4U);
  }
}

TEST_F(Quarantine, APoolThatIsOutOfKeysFailsOrWaits) {
  simulate();
  cache_options.quarantine_ms = 1500;
  options.max_windows = 1;
  open();
  KeyLog log(1500 * sys::kMillisecond);
  pinwatch_grant_request request = request_for(pages.at());
  bool ran_out = false;
  for (int round = 0; round < 600; ++round) {
    pinwatch_granted granted;
    const int error = pinwatch_grant(pool, &request, &granted);
    if (error != 0) {
      ASSERT_EQ(std::pair(error, ran_out), std::pair(-ENOKEY, false));
      ran_out = true;
      request.flags = PINWATCH_GRANT_WAIT;
      continue;
    }
    post(granted.chain);
    ASSERT_TRUE(drain());
    ASSERT_TRUE(log.is_fresh(granted.rkey));
    pinwatch_revoke(pool, granted.id);
    fence_by_completion(granted.id);
  }
  EXPECT_TRUE(ran_out);
  EXPECT_GT(log.repeats, 256U);
}

TEST_F(Quarantine, AWindowIsReplacedAtItsLimitOfBinds) {
  for (const uint32_t capability : {PINWATCH_DEVICE_WINDOW_2, PINWATCH_DEVICE_WINDOW_1}) {
    simulate({.capabilities = capability, .max_binds = 5});
    cache_options.quarantine_ms = 20;
    options.max_grants = 20;
    open();
    KeyLog log(20 * sys::kMillisecond);
    for (int round = 0; round < 2000; ++round) {
      const pinwatch_granted granted = grant(pages.at());
      ASSERT_TRUE(log.is_fresh(granted.rkey));
      pinwatch_revoke(pool, granted.id);
    }
    EXPECT_TRUE(eventually([&] { return counts().parked == 0; }));
    EXPECT_GT(counts().windows_closed, 300U);
    TearDown();
  }
  pool = nullptr;
  cache = nullptr;
}

}  // namespace
}  // namespace pinwatch::test
