// A simulated backend. It pins nothing, keeps books, and fails when told to.
#pragma once

#include <gtest/gtest.h>
#include <pinwatch/pinwatch.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "tests/support/memory.h"

namespace pinwatch::test {

inline pinwatch_cache_options default_options() {
  pinwatch_cache_options options{};
  options.size = sizeof(options);
  return options;
}

// With SIZE_MAX, a cache merges regions under any RLIMIT_MEMLOCK.
inline pinwatch_cache_options with_limit(size_t bytes) {
  pinwatch_cache_options options = default_options();
  options.max_pinned_bytes = bytes;
  return options;
}

inline pinwatch_cache_options options_with(uint64_t flags) {
  pinwatch_cache_options options = default_options();
  options.flags = flags;
  return options;
}

inline pinwatch_acquire_options with_flags(uint64_t flags, void* argument = nullptr) {
  pinwatch_acquire_options options{};
  options.size = sizeof(options);
  options.flags = flags;
  options.argument = argument;
  return options;
}

inline pinwatch_stats stats_of(pinwatch_cache* cache) {
  pinwatch_stats stats{};
  stats.size = sizeof(stats);
  EXPECT_EQ(pinwatch_cache_stats(cache, &stats), 0);
  return stats;
}

inline Range extent_of(const pinwatch_region& region) {
  return Range::clamped(address_of(region.address), region.length);
}

class FakeDevice {
 public:
  // Each may return an error. They run with no lock held.
  std::function<int(const pinwatch_region&)> before_register;
  std::function<int(const pinwatch_region&)> before_deregister;
  bool has_odp = false;

  std::atomic<uint32_t> registrations{0};

  ~FakeDevice() { EXPECT_EQ(live(), 0U) << "registrations leaked"; }

  pinwatch_backend backend() {
    return {sizeof(pinwatch_backend),
            this,
            [](void* self, pinwatch_region* region) { return of(self).add(*region); },
            [](void* self, const pinwatch_region* region) { return of(self).remove(*region); },
            [](void* self, uint32_t) { return of(self).has_odp ? 1 : 0; },
            nullptr,
            0};
  }

  size_t live() {
    const std::lock_guard guard(mutex_);
    return live_.size();
  }
  bool is_live(uint32_t key) {
    const std::lock_guard guard(mutex_);
    return live_.contains(key);
  }
  size_t most_live() {
    const std::lock_guard guard(mutex_);
    return most_live_;
  }

 private:
  static FakeDevice& of(void* self) { return *static_cast<FakeDevice*>(self); }

  int add(pinwatch_region& region) {
    if (const int error = before_register ? before_register(region) : 0) return error;
    region.lkey = region.rkey = ++registrations;
    const std::lock_guard guard(mutex_);
    live_[region.lkey] = extent_of(region);
    most_live_ = std::max(most_live_, live_.size());
    return 0;
  }

  int remove(const pinwatch_region& region) {
    if (const int error = before_deregister ? before_deregister(region) : 0) return error;
    const std::lock_guard guard(mutex_);
    EXPECT_EQ(live_[region.lkey], extent_of(region)) << "deregistered twice, or changed";
    live_.erase(region.lkey);
    return 0;
  }

  std::mutex mutex_;
  std::map<uint32_t, Range> live_;
  size_t most_live_ = 0;
};

class Lease {
 public:
  Lease(pinwatch_cache* cache, const void* address, size_t bytes, uint32_t access = 0) {
    errno = -pinwatch_acquire(cache, address, bytes, access, &lease_);
    must(errno == 0, "pinwatch_acquire");
  }
  Lease(pinwatch_cache* cache, const void* address, size_t bytes, uint32_t access,
        const pinwatch_acquire_options& options) {
    errno = -pinwatch_acquire_ex(cache, address, bytes, access, &options, &lease_);
    must(errno == 0, "pinwatch_acquire_ex");
  }
  ~Lease() { release(); }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  void release() { pinwatch_release(&lease_); }
  const pinwatch_region* operator->() const { return lease_.region; }
  [[nodiscard]] Range extent() const { return extent_of(*lease_.region); }
  [[nodiscard]] const pinwatch_lease* get() const { return &lease_; }

 private:
  pinwatch_lease lease_{};
};

class FakeCache : public FakeDevice {
 public:
  explicit FakeCache(const pinwatch_cache_options& options = default_options()) {
    const pinwatch_backend callbacks = backend();
    errno = -pinwatch_cache_open(&callbacks, &options, &cache_);
    must(errno == 0, "pinwatch_cache_open");
  }
  ~FakeCache() { EXPECT_EQ(cache_ != nullptr ? close() : 0, 0); }
  FakeCache(const FakeCache&) = delete;
  FakeCache& operator=(const FakeCache&) = delete;

  operator pinwatch_cache*() const { return cache_; }  // NOLINT(google-explicit-constructor)

  int close() {
    const int error = pinwatch_cache_close(cache_);
    if (error == 0) cache_ = nullptr;
    return error;
  }

  // Acquires and releases. Keys are never reused, so the same key means a hit.
  uint32_t key(const void* address, size_t bytes = 1, uint32_t access = 0) const {
    return Lease(cache_, address, bytes, access)->lkey;
  }

  [[nodiscard]] pinwatch_stats stats() const { return stats_of(cache_); }

 private:
  pinwatch_cache* cache_ = nullptr;
};

}  // namespace pinwatch::test
