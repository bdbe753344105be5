#pragma once

#include <algorithm>
#include <atomic>

#include "base/containers/arena.h"
#include "cache/backends/device.h"
#include "cache/domains/domain_set.h"

namespace pinwatch::cache {

// What a backend is shown of a region when one key's turn comes.
inline pinwatch_region with_key(const pinwatch_region& region, const pinwatch_key& key) {
  return {.address = region.address,
          .length = region.length,
          .access = region.access,
          .lkey = key.lkey,
          .rkey = narrow_key(key.rkey),
          .handle = key.handle,
          .argument = key.argument,
          .kind = region.kind,
          .memory = region.memory,
          .device = region.device,
          .dmabuf_fd = -1,
          .dmabuf_offset = 0};
}

// A region's keys, by the domain's number. A hit reads domains() and then keys(), with no lock.
class KeyTable {
 public:
  [[nodiscard]] DomainSet domains() const { return domains_.load(std::memory_order_acquire); }
  [[nodiscard]] const pinwatch_key* keys() const { return keys_.load(std::memory_order_acquire); }

  // Under the cache's lock. An array that is outgrown stays, because leases point at it. The room
  // stays when the region is used again, so the waste is bounded.
  bool make_room(DomainSet set, Arena& arena) {
    const size_t needed = std::bit_ceil(static_cast<size_t>(std::bit_width(set)));
    if (needed <= room_) return true;
    auto* larger = static_cast<pinwatch_key*>(arena.allocate(needed * sizeof(pinwatch_key)));
    if (larger == nullptr) return false;
    std::copy_n(keys(), room_, larger);
    keys_.store(larger, std::memory_order_release);
    room_ = needed;
    return true;
  }

  // Under the cache's lock, or by the only thread that knows the region. A key is set before its
  // domain is added.
  pinwatch_key* to_fill() { return keys_.load(std::memory_order_relaxed); }
  void add(DomainSet set) { domains_.fetch_or(set, std::memory_order_release); }

  // True for the one thread that may now deregister the key.
  bool take(size_t domain) { return (domains_.fetch_and(~only(domain)) & only(domain)) != 0; }

 private:
  std::atomic<DomainSet> domains_{0};         // add() pairs with domains()
  std::atomic<pinwatch_key*> keys_{&first_};  // make_room() pairs with keys()
  size_t room_ = 1;
  pinwatch_key first_{};
};

}  // namespace pinwatch::cache
