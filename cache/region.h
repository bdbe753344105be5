#pragma once

#include <span>

#include "base/checks.h"
#include "cache/domains/key_table.h"
#include "cache/leases/slots.h"
#include "cache/request.h"
#include "cache/rights.h"
#include "notifier/watch.h"
#include "runtime/slow_path.h"

namespace pinwatch::cache {

class Cache;
struct ByAddress;
struct ByAge;

// How far a region reaches beyond its request, widest first. A miss starts with the widest shape
// that its cache allows, and goes on to the next whenever one cannot be watched or registered.
enum class Shape : uint8_t {
  kAddressSpace,  // PINWATCH_ODP_COVER, on a device with implicit ODP
  kCover,         // PINWATCH_ODP_COVER on any other
  kAligned,       // widened to the cache's alignment, and merged with the regions there
  kMerged,
  kPages,      // the request's own pages
  kUnwatched,  // the same, with no watch
};

constexpr bool is_widened(Shape shape) { return shape < Shape::kPages; }

// What ends a region, apart from eviction and flushing.
enum class Lifetime : uint8_t {
  kOneLease,          // it is never indexed
  kOwned,             // its last lease, all of which are counted: PINWATCH_WHILE_LEASED
  kWhileLeased,       // its last counted lease: it is uncached, or alone exceeds a limit
  kUntilPagesChange,  // its watch
  kUntilUnmapped,     // paged on demand where nothing watches, so each hit asks the kernel
  kBeyondItsMemory,   // nothing: it is a covering region
};

// For pinwatch_why_not_cached(). The tool has the same words.
constexpr const char* word_for(trace::Reason reason) { return trace::name_of(reason).data(); }

// What a miss has decided about a new region.
struct Plan {
  Range extent;
  uint32_t access = 0;
  Shape shape = Shape::kPages;
  size_t merge_credit = 0;  // see Planner::merge()
  pinwatch_kind kind = PINWATCH_KIND_UNCACHED;
  Lifetime lifetime = Lifetime::kOneLease;
  const char* why_not_cached = nullptr;  // if that is the lifetime's meaning
};

// Where a region is on its way from its miss to its deregistration. Ledger::move() changes it.
enum class Stage : uint8_t {
  kUnused,  // in the pool, or being planned
  // An indexed region can be found, though it may be invalid by now.
  kLeased,    // it has a counted lease
  kReleased,  // it has none, and eviction has not yet put it in order
  kIdle,      // it is in the order for eviction
  kInSlot,    // eviction has found it in a lease slot
  // A retired region cannot be found.
  kRetiredLeased,  // it has a counted lease
  kAwaitsBarrier,  // a hit may be taking a slot for it just now
  kRetiredInSlot,
  kUnleased,  // any thread may deregister it
  kDeregistering,
  kRefused,  // a backend has failed to deregister it
};

template <class Enum>
constexpr Enum next_after(Enum value) {
  return static_cast<Enum>(static_cast<uint8_t>(value) + 1);
}

// What some regions count against a cache's limits.
struct Amount {
  size_t regions = 0;
  size_t bytes = 0;
  size_t gpu_bytes = 0;

  [[nodiscard]] bool empty() const { return (regions | bytes | gpu_bytes) == 0; }
  Amount operator+(Amount other) const {
    return {regions + other.regions, bytes + other.bytes, gpu_bytes + other.gpu_bytes};
  }
  Amount operator-(Amount other) const {
    return {regions - other.regions, bytes - other.bytes, gpu_bytes - other.gpu_bytes};
  }
  // The difference, of which no part goes below zero.
  [[nodiscard]] Amount beyond(Amount limit) const {
    return *this - Amount{std::min(regions, limit.regions), std::min(bytes, limit.bytes),
                          std::min(gpu_bytes, limit.gpu_bytes)};
  }
};

// With the watch's state before it and the keys after it, this is the one cache line that a hit
// reads.
struct HitFields {
  // The slow-path word when the region got its LRU stamp, if no flag was raised then.
  hot::Word flags_seen{SlowPathFlags::kNeverSeen};  // stamp() pairs with the fast path
  uintptr_t end = 0;
  // No region's label has this bit. As an optional right it keeps pinwatch_acquire from a region
  // that lacks domain 0, at no cost to the hit.
  static constexpr uint32_t kLacksFirstDomain = 1U << 31;
  std::atomic<uint32_t> optional_rights{0};  // show_domains() pairs with ready_for()
};

// One watched range, with a key for each domain that has asked for it. Its pinwatch_region is what
// the backends are given, and only the keys in that change before it is deregistered.
//
// The memory stays a Region of the same cache until that is closed, so a hit may look at one that
// has been recycled. The watch's state shows that, so a hit reads it before any other member.
class Region final : public notifier::Watch,
                     public HitFields,
                     public pinwatch_region,
                     public IntervalNode<ByAddress>,
                     public IntervalNode<ByAge> {
 public:
  Region() : pinwatch_region{} {}

  void set_cache(Cache& cache) { set_owner(&cache); }
  [[nodiscard]] Cache* cache() const { return static_cast<Cache*>(owner()); }

  // Makes an unused region what was planned for the request, with no key yet. It publishes the
  // watch. False if the pages have changed since that was armed, and some are not the caller's.
  [[nodiscard]] bool begin(const Plan& plan, const Request& request);

  // Both need the cache's lock. `made` has the keys by their domains' numbers.
  void add_keys(DomainSet set, std::span<const pinwatch_key> made);
  bool take_key(size_t domain);

  // Whether the region is valid, is watched and serves the request. The arguments may be invalid.
  [[nodiscard, gnu::always_inline]] bool ready_for(uintptr_t start, size_t bytes,
                                                   uint32_t asked) const {
    return ready_as(start, bytes, asked | optional_rights.load(std::memory_order_acquire));
  }

  [[nodiscard, gnu::always_inline]] bool ready_for(uintptr_t start, size_t bytes, uint32_t asked,
                                                   DomainSet wanted) const {
    const uint32_t optional = optional_rights.load(std::memory_order_relaxed) & ~kLacksFirstDomain;
    return ready_as(start, bytes, asked | optional) && has_all(table.domains(), wanted);
  }

  // A hit may take a slot for a region that has been recycled as an owned one. No scan looks for
  // that slot, so the hit must read nothing but the state.
  [[nodiscard]] bool is_valid_for_a_slot() const { return valid_without(kOwnedLabel); }

  [[nodiscard]] bool serves(Range bytes, uint32_t asked) const {
    return covers(bytes) && rights::serve(access, asked);
  }
  [[nodiscard]] bool has_rights_for(const Request& request) const {
    return is_owned() == request.is_owned() &&
           (rights::serve(access, request.access) ||
            (is_owned() && rights::serve(access & ~rights::kRemote, request.access)));
  }
  [[nodiscard]] bool covers(Range bytes) const {
    return extent().contains(bytes) &&
           (buffer_.empty() || has_only_pages_of(bytes) ||
            (buffer_.contains(bytes) && (has_counted_lease() || has_buffer_in_slot())));
  }
  [[nodiscard]] bool matches_but_for_keys(const Request& request) const {
    return valid() && covers(request.bytes) && has_rights_for(request) &&
           (!request.is_exact || has_only_pages_of(request.bytes));
  }
  [[nodiscard]] bool matches(const Request& request) const {
    return matches_but_for_keys(request) && has_all(table.domains(), request.domains);
  }
  [[nodiscard]] bool has_only_pages_of(Range bytes) const {
    return bytes.pages().contains(extent());
  }

  // An uncached region stays indexed while it has a counted lease. Only a request for all of its
  // bytes gets one, and so promises that they keep their pages. Requests inside it get a slot. The
  // same holds for `buffer_`, except that its region stays, and that one such lease may be in a
  // slot.
  [[nodiscard]] bool is_kept_by(Range bytes) const {
    const Range whole = kind == PINWATCH_KIND_UNCACHED ? extent() : buffer_;
    return !whole.empty() && bytes.contains(whole);
  }
  [[nodiscard]] bool can_count_lease_on(Range bytes) const {
    return (kind != PINWATCH_KIND_UNCACHED && buffer_.empty()) || is_kept_by(bytes);
  }
  // A hit calls it with the slot that it has reserved. False if the lease must be counted instead.
  bool accept_slot(const Slot* slot, Range bytes);
  [[nodiscard]] bool has_counted_lease() const { return counted_leases.load() != 0; }
  // The cache's lock makes this a single step.
  void count_leases(int change) {
    counted_leases.store(counted_leases.load() + change, std::memory_order_relaxed);
  }

  [[nodiscard]] Range extent() const { return Range::clamped(address_of(address), length); }
  [[nodiscard]] bool is_indexed() const {
    return stage >= Stage::kLeased && stage <= Stage::kInSlot;
  }
  [[nodiscard]] bool counts_against_limits() const { return lifetime > Lifetime::kWhileLeased; }
  [[nodiscard]] bool is_owned() const { return lifetime == Lifetime::kOwned; }
  [[nodiscard]] bool is_paged() const { return kind == PINWATCH_KIND_ODP; }
  [[nodiscard]] bool is_remote() const { return (access & rights::kRemote) != 0; }
  [[nodiscard]] bool is_on_gpu() const { return memory != PINWATCH_MEMORY_HOST; }
  [[nodiscard]] bool pins_host_memory() const { return !is_paged() && !is_on_gpu(); }
  [[nodiscard]] bool pins_private_pages() const {
    return pins_host_memory() && !sharing().all_shared;
  }
  [[nodiscard]] size_t page_bytes() const {
    return pins_host_memory() ? extent().pages().size() : 0;
  }
  // Whether a region of these domains can take this one's place.
  [[nodiscard]] bool has_only(DomainSet set) const {
    return table.domains() != 0 && has_all(set, coming_domains());
  }
  [[nodiscard]] DomainSet coming_domains() const { return table.domains() | adding; }

  // For a leased region. They give what pinwatch_is_stale() and pinwatch_why_not_cached() do.
  [[nodiscard]] int is_stale(Range bytes);
  [[nodiscard]] const char* why_not_cached() const;
  // Whether the module has reported any of these pages since the region was armed.
  [[nodiscard]] bool module_has_reported(Range bytes) const;
  [[nodiscard]] trace::Registration for_the_trace(DomainSet shown) const;

  KeyTable table;
  std::atomic<uint64_t> last_used{0};  // relaxed; on the cache's clock
  // Leases that have no slot. It changes under the cache's lock. The trace and serves() need none.
  std::atomic<int64_t> counted_leases{0};  // relaxed
  // The latest scan after which a hit has taken a slot for it. Reuse of the region keeps it.
  std::atomic<uint64_t> leased_since_scan{0};  // Leases::mark() pairs with may_be_in_slot()
  std::atomic<bool> is_taken{false};           // by an exclusive lease
  std::atomic<Lifetime> lifetime{};            // only Ledger::recharge() shortens it
  Region* next_in_stack = nullptr;
  const Request* being_planned_for = nullptr;  // good only while the region is being armed

  // The rest is under the cache's lock.
  Stage stage = Stage::kUnused;
  Shape shape = Shape::kPages;
  bool is_chunk = false;              // so it merges with no other
  bool is_of_a_job = false;           // so any thread may make its first keys
  bool is_wider_than_leased = false;  // a counted lease is for only some of its pages
  int64_t owners = 0;  // of an owned region: its leases on all of its bytes, which keep it indexed
  DomainSet adding = 0;  // the domains whose keys are being made
  Amount charge;         // see Ledger
  struct HugePages {     // see huge_pages.cpp
    bool is_in_some = false;
    std::array<bool, 2> pays_for_end{};
    size_t bytes = 0;
  } huge_pages;
  size_t merge_credit = 0;
  uint64_t seen_in_slot = 0;  // see Leases::in_slot()
  uint64_t last_used_when_checked = 0;
  sys::Nanos idle_since = 0;
  ListLink<Region> link_in_stage;
  ListLink<Region> link_in_batch;

 private:
  static constexpr uint32_t kOwnedLabel = 1U << 30;

  [[nodiscard, gnu::always_inline]] bool ready_as(uintptr_t start, size_t bytes,
                                                  uint32_t label) const {
    return usable_with(label) && start >= address_of(address) && start + bytes > start &&
           start + bytes <= end;
  }
  [[nodiscard]] bool has_buffer_in_slot() const;
  void show_domains();

  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override;
  [[nodiscard]] bool follows_protection() const override;
  [[nodiscard]] bool needs_only_unmaps(const notifier::MappingInfo& mapped) const override;

  // Set only under mimalloc: the bytes that the miss asked for. They may have been freed unless all
  // of them are leased. A lease on a part would then pin free blocks, which a fork could tear.
  Range buffer_;
  std::atomic<const Slot*> slot_of_buffer_{nullptr};  // accept_slot() pairs with serves()
  // These two are under the registry's lock, while it is published.
  Range changed_;   // has every byte for which a change was reported
  Range reported_;  // the same for the module's reports
  const char* why_not_cached_ = nullptr;
  // The worker may empty the table before an invalidation has been traced.
  std::atomic<DomainSet> traced_domains_{0};  // show_domains() pairs with describe()
};

}  // namespace pinwatch::cache
