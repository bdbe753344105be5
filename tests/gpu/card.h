// A backend that sees GPU memory as a card would. With the fake driver it holds what it registers,
// and can read that back. With a real one it can do so only for mapped memory, through an alias.
#pragma once

#include <pinwatch/pinwatch.h>

#include <optional>

#include "tests/gpu/fixture.h"
#include "tests/gpu/unseen.h"
#include "tests/support/fake_device.h"
#include "tools/selftest/gpu/reader.h"

namespace pinwatch::test::cuda {

class Card : public Reader {
 public:
  std::function<int(const pinwatch_region&)> before_register;
  std::function<void()> before_deregister;
  bool has_odp = false;

  pinwatch_backend backend() {
    return {sizeof(pinwatch_backend),
            this,
            [](void* self, pinwatch_region* region) { return of(self).add(*region); },
            [](void* self, const pinwatch_region* region) { return of(self).remove(region->lkey); },
            [](void* self, uint32_t) { return of(self).has_odp ? 1 : 0; },
            nullptr,
            0};
  }

  int add(pinwatch_region& region) {
    if (const int error = before_register ? before_register(region) : 0) return error;
    Registration made{.shown = region, .pin = nullptr, .aliases = {}};
    const Address start = address_of(region.address);
    if (fake_ == nullptr) {
      made.aliases = aliases_for(extent_of(region));
    } else if (region.kind != PINWATCH_KIND_ODP &&
               (region.dmabuf_fd >= 0 || buffer_id(start) != kNoBuffer)) {
      made.pin = region.dmabuf_fd >= 0
                     ? fake_->attach(region.dmabuf_fd, region.dmabuf_offset, region.length)
                     : fake_->pin(start, region.length);
      if (made.pin == nullptr) return -errno;
    }
    const std::lock_guard guard(mutex_);
    region.lkey = region.rkey = ++last_key_;
    live_[region.lkey] = made;
    return 0;
  }

  int remove(uint32_t key) {
    if (before_deregister) before_deregister();
    const std::lock_guard guard(mutex_);
    if (fake_cuda::Pin* const pin = live_.at(key).pin) fake_->unpin(pin);
    live_.erase(key);
    return 0;
  }

  uint32_t pin(Range range) override {
    pinwatch_region region{};
    region.address = range.pointer();
    region.length = range.size();
    region.dmabuf_fd = -1;
    must(add(region) == 0, "registering");
    return region.lkey;
  }
  void unpin(uint32_t key) override { remove(key); }

  std::optional<uint32_t> read(uint32_t key, Address address) override {
    const std::lock_guard guard(mutex_);
    const Registration& registration = live_.at(key);
    if (registration.shown.kind == PINWATCH_KIND_ODP) return read_word(address);
    if (registration.pin == nullptr) return read_alias(registration.aliases, address);
    uint32_t word = 0;
    fake_->read(registration.pin, address - address_of(registration.shown.address), &word,
                sizeof(word));
    return word;
  }

  // What register_range was given.
  pinwatch_region shown(uint32_t key) {
    const std::lock_guard guard(mutex_);
    return live_.at(key).shown;
  }
  size_t live() {
    const std::lock_guard guard(mutex_);
    return live_.size();
  }

 private:
  struct Registration {
    pinwatch_region shown;
    fake_cuda::Pin* pin;
    std::map<Address, Address> aliases;  // they are left to the exit
  };

  static Card& of(void* self) { return *static_cast<Card*>(self); }

  fake_cuda::Controls* const fake_ = (driver(), fake_cuda::controls());
  std::mutex mutex_;
  std::map<uint32_t, Registration> live_;
  uint32_t last_key_ = 0;
};

inline pinwatch_cache_options gpu_options() {
  pinwatch_cache_options options = default_options();
  options.flags = PINWATCH_CACHE_CUDA;
  return options;
}

class GpuCache : public Card {
 public:
  explicit GpuCache(const pinwatch_cache_options& options = gpu_options()) {
    const pinwatch_backend callbacks = backend();
    errno = -pinwatch_cache_open(&callbacks, &options, &cache_);
    must(errno == 0, "pinwatch_cache_open");
  }
  ~GpuCache() override {
    EXPECT_EQ(pinwatch_cache_close(cache_), 0);
    EXPECT_EQ(live(), 0U);
  }
  GpuCache(const GpuCache&) = delete;
  GpuCache& operator=(const GpuCache&) = delete;

  operator pinwatch_cache*() const { return cache_; }  // NOLINT(google-explicit-constructor)

  // Acquires and releases. Keys are never reused, so the same key means a hit.
  uint32_t key(Address address, size_t bytes = 4, uint32_t access = 0) const {
    return Lease(cache_, pointer_to(address), bytes, access)->lkey;
  }

  // The word that the card finds at the end of the range.
  std::optional<uint32_t> send(Address address, size_t bytes = 4) {
    const Lease lease(cache_, pointer_to(address), bytes);
    return read(lease->lkey, address + bytes - 4);
  }

  [[nodiscard]] pinwatch_stats stats() const { return stats_of(cache_); }

 private:
  pinwatch_cache* cache_ = nullptr;
};

inline bool is_intercepted() { return (pinwatch_features() & PINWATCH_HAS_GPU_HOOKS) != 0; }

// A cached buffer that has gone unseen shows that some code bypasses the hooks.
inline void bypass_the_hooks() {
  GpuCache cache;
  const Address address = allocate();
  cache.key(address);
  call_unseen("cuMemFree_v2", address);
  must(eventually([] { return !is_intercepted(); }), "bypassing the hooks");
}

}  // namespace pinwatch::test::cuda
