#include <mutex>

#include "tools/selftest/gpu/caching_reader.h"
#include "tools/selftest/gpu/memory.h"

namespace pinwatch::selftest::cuda {
namespace {

class StandIn final : public CachingReader {
 public:
  Cache open_cache() override {
    pinwatch_backend backend{};
    backend.size = sizeof(backend);
    backend.context = this;
    backend.register_range = [](void* self, pinwatch_region* region) {
      try {
        region->lkey = static_cast<StandIn*>(self)->pin(
            Range::clamped(address_of(region->address), region->length));
        return 0;
      } catch (const std::exception&) {
        return -EIO;
      }
    };
    backend.deregister = [](void* self, const pinwatch_region* region) {
      static_cast<StandIn*>(self)->unpin(region->lkey);
      return 0;
    };
    return Cache(backend, cache_options());
  }

  uint32_t pin(Range range) override {
    const std::map<Address, Address> aliases = aliases_for(range);
    const std::lock_guard guard(mutex_);
    aliases_[++last_key_] = aliases;
    return last_key_;
  }

  // The aliases are left to the exit, since this may run inside a call of the driver.
  void unpin(uint32_t key) override {
    const std::lock_guard guard(mutex_);
    aliases_.erase(key);
  }

  std::optional<uint32_t> read(uint32_t key, Address address) override {
    const std::lock_guard guard(mutex_);
    return read_alias(aliases_.at(key), address);
  }

 private:
  std::mutex mutex_;
  std::map<uint32_t, std::map<Address, Address>> aliases_;  // by key
  uint32_t last_key_ = 0;
};

}  // namespace

std::unique_ptr<CachingReader> open_stand_in() { return std::make_unique<StandIn>(); }

}  // namespace pinwatch::selftest::cuda
