#include "adapters/sanitizer/quarantine.h"

#include <sys/mman.h>

#include <cstring>
#include <span>

#include "adapters/preload.h"
#include "adapters/sanitizer/keys.h"
#include "adapters/sanitizer/lock.h"
#include "notifier/mapping_info.h"
#include "trace/trace.h"

namespace pinwatch::sanitizer::quarantine {
namespace {

constexpr uint8_t kPattern = 0xdb;

struct Freed : IntervalNode<Freed> {  // the key has the addresses that the program knew
  Range kept;                         // the block, or the pages at their new address
  uintptr_t first_byte = 0;           // where the first byte of the key is now
  uintptr_t buffer = 0;               // the start of what the program freed
  Free* give_back = nullptr;          // for a block
  uint32_t cause = 0;
  trace::Origin origin{};
  uint64_t serial = 0;  // later keys at this address are for other memory
  ListLink<Freed> by_age;
};

// Blocks and pages have a bound each, because a hook of munmap may not call free to make room.
struct Part {
  List<Freed, &Freed::by_age> oldest_first;
  size_t count = 0;
  size_t bytes = 0;  // in whole pages
  size_t limit = 0;
};
constexpr size_t kMostBlocks = 16384;
constexpr size_t kMostMappings = 1024;

struct State {
  Pool<Freed> pool{};
  IntervalTree<Freed> all;
  Part blocks;
  Part mappings;
};
PINWATCH_FORK_WIPED(State, state);

std::span<uint8_t> bytes_under(const Key& key, const Freed& freed) {
  if (!key.peers_can_write || key.serial > freed.serial) return {};
  const Range bytes =
      freed.key.intersection(key.host_bytes()).rebased(freed.key.start, freed.first_byte);
  return {pointer_to<uint8_t>(bytes.start), bytes.size()};
}

void check(const Key& key, const Freed& freed) {
  const std::span<uint8_t> bytes = bytes_under(key, freed);
  if (bytes.empty() || (bytes[0] == kPattern &&
                        std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0)) {
    return;
  }
  const auto is_changed = [](uint8_t byte) { return byte != kPattern; };
  const uintptr_t first = address_of(std::to_address(std::ranges::find_if(bytes, is_changed)));
  trace::write({{.type = trace::Type::kWriteAfterFree,
                 .thread = freed.origin.thread,
                 .cause = freed.cause,
                 .source = PINWATCH_FROM_HOOK,
                 .range = {freed.buffer, freed.key.end},
                 .registration = key.shown,
                 .offset = first - freed.first_byte + (freed.key.start - freed.buffer),
                 .count = static_cast<uint64_t>(std::ranges::count_if(bytes, is_changed))},
                {.registered_at = key.registered_at, .released_at = freed.origin.stack}});
  std::ranges::fill(bytes, kPattern);  // so that another key does not report it again
}

// From the first byte that a peer can write to the last.
Range exposed_part(Range bytes) {
  Range part;
  for_each_key(bytes, [&](const Key& key) {
    if (key.peers_can_write) part = part.hull(bytes.intersection(key.host_bytes()));
  });
  return part;
}

void add(Part& part, Freed& freed) {
  freed.serial = next_serial();
  for_each_key(freed.key,
               [&](const Key& key) { std::ranges::fill(bytes_under(key, freed), kPattern); });
  state.all.insert(freed);
  part.oldest_first.append(freed);
  ++part.count;
  part.bytes += freed.kept.pages().size();
}

std::optional<Freed> take_oldest_beyond(Part& part, size_t most) {
  const Locked locked(kHookTimeout);
  if (!locked || (part.count <= most && part.bytes <= part.limit)) return std::nullopt;
  Freed& freed = *part.oldest_first.take_first();
  for_each_key(freed.key, [&](const Key& key) { check(key, freed); });
  state.all.remove(freed);
  --part.count;
  part.bytes -= freed.kept.pages().size();
  state.pool.give_back(&freed);
  return freed;
}

void free_blocks_beyond(size_t most) {
  while (const std::optional<Freed> freed = take_oldest_beyond(state.blocks, most)) {
    const trace::AsIfCalledFrom as_if(freed->origin.stack);
    freed->give_back(pointer_to(freed->kept.start));
  }
}

void unmap_pages_beyond(size_t most) {
  while (const std::optional<Freed> freed = take_oldest_beyond(state.mappings, most)) {
    sys::call(SYS_munmap, freed->kept.start, freed->kept.size());
  }
}

// Fails before Linux 5.7. The pattern must not reach memory that anything else can still read.
std::optional<Range> move_away(Range pages) {
  const auto memory = notifier::MappingInfo::of(pages);
  if (!memory.is_anonymous() || memory.shared) return std::nullopt;
  // They would still count as locked.
  sys::call(SYS_munlock, pages.start, pages.size());
  // The kernel's choice could be a hole that the program is about to fill.
  const long place = sys::call(SYS_mmap, next_hint(pages.size()), pages.size(), PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (place < 0) return std::nullopt;
  if (sys::call(SYS_mremap, pages.start, pages.size(), pages.size(),
                MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, place) >= 0) {
    return Range::clamped(static_cast<uintptr_t>(place), pages.size());
  }
  sys::call(SYS_munmap, place, pages.size());
  return std::nullopt;
}

// `keep` puts the exposed part of the bytes out of the program's reach, and says where that is.
template <class Keep>
bool add_if_possible(Part& part, Range bytes, uint32_t cause, Keep keep) {
  const trace::Origin origin = trace::capture();
  const Locked locked(kHookTimeout);
  Freed* freed = locked ? state.pool.take(arena()) : nullptr;
  if (freed == nullptr) return false;
  freed->key = exposed_part(bytes);
  freed->buffer = bytes.start;
  freed->cause = cause;
  freed->origin = origin;
  if (freed->key.empty() || !keep(*freed)) {
    state.pool.give_back(freed);
    return false;
  }
  add(part, *freed);
  return true;
}

}  // namespace

// A lazy cache registers the blocks that take the place of those kept here, and may never let go of
// them. So the more is pinned, the fewer are kept. Moved pages were pinned anyway. Both kinds
// take address space, of which a program may have little to spare.
void set_room_to_pin(size_t bytes) {
  state.mappings.limit = std::min({preload::settings().quarantine_bytes,
                                   sys::limit_of(RLIMIT_AS) / 64, sys::limit_of(RLIMIT_DATA) / 64});
  state.blocks.limit = std::min(state.mappings.limit, bytes / 4);
}

bool would_take(Range bytes) {
  const Range part = exposed_part(bytes);
  return !part.empty() && part.size() <= state.mappings.limit;
}

std::optional<trace::Stack> where_freed(Range bytes) {
  const Freed* block =
      state.all.find(bytes, [](const Freed& freed) { return freed.first_byte == freed.key.start; });
  return block != nullptr ? std::optional(block->origin.stack) : std::nullopt;
}

void check_writes_through(const Key& key) {
  state.all.for_each(key.host_bytes(), [&](const Freed& freed) { check(key, freed); });
}

bool keep_block(void* block, Range bytes, Free* give_back) {
  const bool kept = add_if_possible(state.blocks, bytes, PINWATCH_FREED, [&](Freed& freed) {
    freed.kept = Range::clamped(address_of(block), bytes.size());
    freed.first_byte = freed.key.start;
    freed.give_back = give_back;
    return bytes.pages().size() <= state.blocks.limit;
  });
  free_blocks_beyond(kMostBlocks);
  return kept;
}

void keep_pages(Range bytes, uint32_t cause) {
  add_if_possible(state.mappings, bytes, cause, [&](Freed& freed) {
    const Range pages = freed.key.pages();
    const std::optional<Range> moved = move_away(pages);
    if (!moved) return false;
    freed.kept = *moved;
    freed.first_byte = freed.key.rebased(pages.start, moved->start).start;
    for_each_key(freed.key, [](const Key& key) {
      if (key.peers_can_write && key.guard != nullptr) key.guard->never_revoke();
    });
    return true;
  });
  unmap_pages_beyond(kMostMappings);
}

void empty() {
  unmap_pages_beyond(0);
  free_blocks_beyond(0);
}

}  // namespace pinwatch::sanitizer::quarantine
