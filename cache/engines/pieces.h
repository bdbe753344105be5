#pragma once

#include <memory>
#include <span>

#include "base/function_ref.h"
#include "cache/region.h"

namespace pinwatch::cache {

// Fills in what a caller sees of a lease on one region.
[[gnu::always_inline]] inline void describe_piece(const Region& region, const void* address,
                                                  size_t length, pinwatch_piece& piece) {
  piece = {const_cast<void*>(address), length, region.table.keys(), &region, nullptr};
}

// A buffer that is cut into pieces, and the lease on each, which it releases.
class Pieces : Immovable {
 public:
  struct Item {
    pinwatch_piece piece{};
    pinwatch_lease lease{};
    bool lacks_keys = false;
    bool is_new = false;  // its region had no key before

    [[nodiscard]] Range bytes() const {
      return Range::clamped(address_of(piece.address), piece.length);
    }
  };

  // Cuts at each multiple of `chunk_bytes`, or nowhere if that is 0.
  static int cut(Range bytes, size_t chunk_bytes, std::unique_ptr<Pieces>& pieces);
  ~Pieces();

  [[nodiscard]] std::span<Item> items() const { return {items_.get(), count_}; }
  // The part of the whole buffer's request that is for one of them.
  [[nodiscard]] Request request_for(const Item& item, Request whole) const;

  // Passes the leases on to the caller, for those of `domains` that each piece has a key for.
  // -ENODEV: a domain has been removed meanwhile.
  static int deliver(std::unique_ptr<Pieces> pieces, const Request& request, DomainSet domains,
                     pinwatch_multi_lease& lease);

 private:
  Pieces() = default;

  std::unique_ptr<Item[]> items_;  // NOLINT(modernize-avoid-c-arrays)
  size_t count_ = 0;
};

// A lease's opaque[0] is a slot. If that is zero, opaque[1] is the Pieces, or for a counted lease
// zero or this.
inline constexpr uintptr_t kPartOfOwnedRegion = 1;

// Releases any lease, and zeroes it.
void release(pinwatch_lease& lease);
// Visits each region of a held lease, with the bytes that the lease may use of it.
void for_each_region(const pinwatch_lease& lease, FunctionRef<void(Region&, Range)> visit);

inline Region* region_of(const pinwatch_lease& lease) {
  return static_cast<Region*>(const_cast<pinwatch_region*>(lease.region));
}

}  // namespace pinwatch::cache
