#include "cache/engines/pieces.h"

#include "cache/cache.h"

namespace pinwatch::cache {
namespace {

constexpr size_t kMostPieces = size_t{1} << 20;

Pieces* pieces_of(const pinwatch_lease& lease) {
  const bool has_pieces = lease.opaque[0] == 0 && lease.opaque[1] > kPartOfOwnedRegion;
  return has_pieces ? pointer_to<Pieces>(lease.opaque[1]) : nullptr;
}

}  // namespace

int Pieces::cut(Range bytes, size_t chunk_bytes, std::unique_ptr<Pieces>& pieces) {
  const size_t count =
      chunk_bytes == 0 ? 1 : (bytes.end - 1) / chunk_bytes - bytes.start / chunk_bytes + 1;
  if (count > kMostPieces) return -E2BIG;
  pieces.reset(new (std::nothrow) Pieces);
  if (pieces != nullptr) pieces->items_.reset(new (std::nothrow) Item[count]);
  if (pieces == nullptr || pieces->items_ == nullptr) return -ENOMEM;
  pieces->count_ = count;
  for (Item& item : pieces->items()) {
    const size_t to_the_cut = count == 1 ? SIZE_MAX : chunk_bytes - bytes.start % chunk_bytes;
    item.piece.address = bytes.pointer();
    item.piece.length = std::min(bytes.size(), to_the_cut);
    bytes.start += item.piece.length;
  }
  return 0;
}

Pieces::~Pieces() {
  for (Item& item : items()) release(item.lease);
}

Request Pieces::request_for(const Item& item, Request whole) const {
  whole.dmabuf_offset += item.bytes().start - whole.bytes.start;
  whole.bytes = item.bytes();
  whole.is_chunk = count_ > 1;
  return whole;
}

int Pieces::deliver(std::unique_ptr<Pieces> pieces, const Request& request, DomainSet domains,
                    pinwatch_multi_lease& lease) {
  const std::span<Item> items = pieces->items();
  for (Item& item : items) {
    const Region& region = *region_of(item.lease);
    domains &= region.table.domains();
    describe_piece(region, item.piece.address, item.piece.length, item.piece);
    if (&item != &items.front()) (&item)[-1].piece.next = &item.piece;
  }
  if (!request.is_content_with(domains)) return -ENODEV;
  lease.first = items.front().piece;
  lease.domains = domains;
  lease.lease = {lease.first.region, {0, address_of(pieces.release())}};
  return 0;
}

void release(pinwatch_lease& lease) {
  const pinwatch_lease held = std::exchange(lease, {});
  if (held.opaque[0] != 0) return pointer_to<Slot>(held.opaque[0])->release();
  if (const Pieces* const pieces = pieces_of(held)) {
    const SavedErrno saved;
    delete pieces;
    return;
  }
  // A region that was inherited through fork is all zero.
  Region* const region = region_of(held);
  if (region == nullptr || region->cache() == nullptr) return;
  region->cache()->release_counted(*region, held.opaque[1] == kPartOfOwnedRegion);
}

void for_each_region(const pinwatch_lease& lease, FunctionRef<void(Region&, Range)> visit) {
  const Pieces* const pieces = pieces_of(lease);
  if (pieces == nullptr) return visit(*region_of(lease), region_of(lease)->extent());
  for (const Pieces::Item& item : pieces->items()) visit(*region_of(item.lease), item.bytes());
}

}  // namespace pinwatch::cache
