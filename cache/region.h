#pragma once

#include <pinwatch/pinwatch.h>

#include <span>

#include "base/checks.h"
#include "base/linux/sys.h"
#include "cache/domains/key_table.h"
#include "cache/rights.h"
#include "cache/leases/slots.h"
#include "notifier/watch.h"
#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"
#include "runtime/slow_path.h"

namespace pinwatch::cache {

class Cache;
struct ByAddress;
struct ByAge;

struct Request {
  Range bytes;
  uint32_t asked = 0;   // the rights as the caller gave them
  uint32_t access = 0;  // those, and the rights that they imply
  uint64_t flags = 0;
  void* argument = nullptr;
  DomainSet domains = kFirstDomain;
  DomainSet* refused = nullptr;     // gets the domain whose backend fails
  uint64_t additions = UINT64_MAX;  // Domains::additions() when it was made
  const std::atomic<bool>* cancelled = nullptr;
  bool takes_any_domains = false;  // it does without those that are removed meanwhile
  bool is_chunk = false;
  bool in_background = false;  // so its bytes need not be the caller's any more
  bool is_exact = false;       // it takes no region that has other pages
  bool is_counted = false;     // as a miss

  [[nodiscard]] bool bypasses_cache() const { return (flags & PINWATCH_BYPASS_CACHE) != 0; }
  [[nodiscard]] bool is_cancelled() const { return cancelled != nullptr && cancelled->load(); }
  // Zero if it may register.
  [[nodiscard]] int error_of_a_miss() const {
    if ((flags & PINWATCH_LOOKUP_ONLY) != 0) return -ENOENT;
    return (flags & PINWATCH_NO_WAIT) != 0 ? -EAGAIN : 0;
  }
  [[nodiscard]] bool is_content_with(DomainSet part) const {
    return part == domains || (takes_any_domains && part != 0);
  }
  bool narrow_to(DomainSet part) {
    const bool is_content = is_content_with(part);
    domains = part;
    return is_content;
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

// One watched range, with a key for each domain that has asked for it. Its memory stays a Region of
// the same cache until that is closed, so a hit may look at one that has been recycled. Its state
// shows that, so a hit reads the state before any other member.
class Region final : public notifier::Watch,
                     public HitFields,
                     public pinwatch_region,
                     public IntervalNode<ByAddress>,
                     public IntervalNode<ByAge> {
 public:
  enum class Stage : uint8_t {
    kPrivate,  // one thread's: being built, or uncached
    kIndexed,  // can be found, though it may be invalid by now
    kRetired,  // cannot be found, and waits for its leases to end
  };

  Region() : pinwatch_region{} {}

  void set_cache(Cache& cache) { set_owner(&cache); }
  [[nodiscard]] Cache* cache() const { return static_cast<Cache*>(owner()); }

  bool leave_budget_if_above(size_t bytes) {
    if (budget != Budget::kUsed || !pin_budget::retire_if_above(bytes, pinned_bytes())) {
      return false;
    }
    budget = Budget::kRetired;
    return true;
  }
  void leave_budget() { leave_budget_if_above(0); }

  void note_unpinned() {
    leave_budget();
    if (std::exchange(budget, Budget::kNone) != Budget::kNone) {
      pin_budget::retired -= pinned_bytes();
    }
  }

  bool publish_for_hits(const Request& miss) {
    flags_seen.store(SlowPathFlags::kNeverSeen, std::memory_order_relaxed);
    // A second lease on all of an uncached region must leave the fast path, to be counted.
    end = extent().end - (kind == PINWATCH_KIND_UNCACHED ? 1 : 0);
    const bool parts_are_safe = !pins_private_pages() || fork_pins::heap_survives_extra_pins();
    buffer_ = parts_are_safe || miss.is_exact ? Range{} : miss.bytes;
    if (!buffer_.empty()) end = 0;  // the fast path cannot tell a part from the whole
    show_domains();
    return publish(access | (unwatched ? kUnwatched : 0));
  }

  void describe_as(pinwatch_kind wanted, Range bytes, uint32_t rights, void* for_the_backend) {
    static_cast<pinwatch_region&>(*this) = {
        bytes.pointer(), bytes.size(), rights, 0,      0,  nullptr,
        for_the_backend, wanted,       memory, device, -1, 0};
    on_demand = wanted == PINWATCH_KIND_ODP;
    reported_ = {};
  }

  // Whether the module has reported any of these pages since the region was armed.
  [[nodiscard]] bool module_has_reported(Range bytes) const;

  // Both need the cache's lock. `made` has the keys by their domains' numbers.
  void add_keys(DomainSet set, std::span<const pinwatch_key> made);
  bool take_key(size_t domain);

  // Whether it is valid, is watched and serves the request, which is not checked yet.
  [[nodiscard, gnu::always_inline]] bool ready_for(uintptr_t start, size_t bytes,
                                                   uint32_t asked) const {
    return ready_as(start, bytes, asked | optional_rights.load(std::memory_order_acquire));
  }

  [[nodiscard, gnu::always_inline]] bool ready_for(uintptr_t start, size_t bytes, uint32_t asked,
                                                   DomainSet wanted) const {
    const uint32_t optional = optional_rights.load(std::memory_order_relaxed) & ~kLacksFirstDomain;
    return ready_as(start, bytes, asked | optional) && has_all(table.domains(), wanted);
  }

  [[nodiscard]] bool serves(Range bytes, uint32_t asked) const {
    return extent().contains(bytes) && rights::serve(access, asked) &&
           (buffer_.empty() || has_only_pages_of(bytes) ||
            (buffer_.contains(bytes) && (has_counted_lease() || has_buffer_in_slot())));
  }

  [[nodiscard]] bool matches(const Request& request) const {
    return valid() && serves(request.bytes, request.access) &&
           has_all(table.domains(), request.domains) &&
           (!request.is_exact || has_only_pages_of(request.bytes));
  }
  [[nodiscard]] bool has_only_pages_of(Range bytes) const {
    return bytes.pages().contains(extent());
  }

  // An uncached region stays indexed while it has a counted lease. Only a request for all of its
  // bytes gets one, as its word that they keep their pages. Requests inside it get a slot. The same
  // holds for `buffer_`, except that its region stays, and that one such lease may be in a slot.
  [[nodiscard]] bool is_kept_by(Range bytes) const {
    const Range whole = kind == PINWATCH_KIND_UNCACHED ? extent() : buffer_;
    return !whole.empty() && bytes.contains(whole);
  }
  [[nodiscard]] bool can_count_lease_on(Range bytes) const {
    return (kind != PINWATCH_KIND_UNCACHED && buffer_.empty()) || is_kept_by(bytes);
  }
  // A hit calls it with the slot that it has reserved. False if the lease must be counted instead.
  bool accept_slot(const Slot* slot, Range bytes) {
    const Slot* noted = slot_of_buffer_.load();
    if (!is_kept_by(bytes)) {
      if (noted == slot) slot_of_buffer_.compare_exchange_strong(noted, nullptr);
      return true;
    }
    const bool is_another = noted != nullptr && noted != slot && noted->look().region == this;
    return kind != PINWATCH_KIND_UNCACHED && !is_another &&
           slot_of_buffer_.compare_exchange_strong(noted, slot);
  }
  [[nodiscard]] bool has_counted_lease() const {
    return counted_leases.load(std::memory_order_relaxed) != 0;
  }
  [[nodiscard]] Range extent() const { return Range::clamped(address_of(address), length); }
  [[nodiscard]] bool is_on_gpu() const { return memory != PINWATCH_MEMORY_HOST; }
  [[nodiscard]] bool pins_host_memory() const { return !on_demand && !is_on_gpu(); }
  [[nodiscard]] size_t page_bytes() const {
    return pins_host_memory() ? extent().pages().size() : 0;
  }
  [[nodiscard]] bool pins_private_pages() const {
    return pins_host_memory() && !sharing().all_shared;
  }
  // What it counts against the limits.
  [[nodiscard]] size_t gpu_bytes() const { return is_on_gpu() && !on_demand ? length : 0; }
  [[nodiscard]] size_t pinned_bytes() const { return (page_bytes() + huge_page_bytes) * pins; }
  // Whether a region of these domains can take its place.
  [[nodiscard]] bool has_only(DomainSet set) const {
    return table.domains() != 0 && has_all(set, coming_domains());
  }
  [[nodiscard]] DomainSet coming_domains() const { return table.domains() | adding; }
  [[nodiscard]] bool is_remote() const { return (access & rights::kRemote) != 0; }

  [[nodiscard]] trace::Registration for_the_trace(DomainSet shown) const;

  KeyTable table;
  std::atomic<uint64_t> last_used{0};  // relaxed; on the cache's clock
  // Leases that have no slot. It changes under the cache's lock. The trace and serves() need none.
  std::atomic<size_t> counted_leases{0};  // relaxed
  // The latest scan after which a hit has taken a slot for it. Reuse of the region keeps it.
  std::atomic<uint64_t> leased_since_scan{0};  // Leases::mark() pairs with may_be_in_slot()
  std::atomic<bool> is_taken{false};           // by an exclusive lease; publishes nothing
  Region* next_in_stack = nullptr;
  const Request* being_built_for = nullptr;  // good only while the region is being armed

  // The rest is under the cache's lock.
  Stage stage = Stage::kPrivate;
  bool on_demand = false;
  bool unwatched = false;  // on demand, and no source would see it unmapped
  bool covers = false;     // on demand, and meant to outlive its memory
  bool is_chunk = false;   // it merges with no other
  bool awaits_first_pin = false;
  bool is_wider_than_leased = false;  // a counted lease is for only some of its pages
  bool is_in_huge_pages = false;      // see huge_pages.cpp for this and the next two
  std::array<bool, 2> pays_for_huge_page{};
  size_t huge_page_bytes = 0;
  uint8_t pins = 1;        // how often its pages count; see Cache::count_pins()
  bool set_aside = false;  // see EvictionOrder
  bool transient = false;  // it goes with its leases, and so counts against no limit
  enum class Budget : uint8_t { kNone, kUsed, kRetired };
  Budget budget = Budget::kNone;  // which count of pin_budget.h has its bytes
  size_t merge_credit = 0;        // see Cache::plan()
  uint64_t seen_in_slot = 0;      // see Leases::in_slot()
  uint64_t last_used_when_checked = 0;
  sys::Nanos idle_since = 0;
  DomainSet adding = 0;  // those whose keys are being made
  ListLink<Region> link;
  ListLink<Region> link_of_all;

 private:
  [[nodiscard, gnu::always_inline]] bool ready_as(uintptr_t start, size_t bytes,
                                                  uint32_t label) const {
    return usable_with(label) && start >= address_of(address) && start + bytes > start &&
           start + bytes <= end;
  }
  [[nodiscard]] bool has_buffer_in_slot() const {
    const Slot* const slot = slot_of_buffer_.load();
    const Slot::Contents held = slot != nullptr ? slot->look() : Slot::Contents{};
    return held.region == this && !held.reserved && slot_of_buffer_.load() == slot;
  }
  void show_domains() {
    const uint32_t lack = (table.domains() & kFirstDomain) == 0 ? kLacksFirstDomain : 0;
    optional_rights.store((access & PINWATCH_LOCAL_WRITE) | lack, std::memory_order_release);
    traced_domains_.store(table.domains(), std::memory_order_release);
  }

  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override;
  [[nodiscard]] bool follows_protection() const override;
  [[nodiscard]] bool needs_only_unmaps(const notifier::MappingInfo& mapped) const override;

  // The bytes of its miss, where a fork would tear pinned free blocks. They may have been freed
  // unless all of them are leased, and a lease on a part would then pin free blocks.
  Range buffer_;
  std::atomic<const Slot*> slot_of_buffer_{nullptr};  // accept_slot() pairs with serves()
  Range reported_;  // under the registry's lock, while it is published
  // The worker may empty the table before an invalidation has been traced.
  std::atomic<DomainSet> traced_domains_{0};  // show_domains() pairs with describe()
};

// What some regions count against a cache's limits.
struct Amount {
  size_t regions = 0;
  size_t bytes = 0;
  size_t gpu_bytes = 0;

  [[nodiscard]] bool empty() const { return regions == 0 && bytes == 0 && gpu_bytes == 0; }
  void add(const Region& region) {
    *this = {regions + 1, bytes + region.pinned_bytes(), gpu_bytes + region.gpu_bytes()};
  }
  void remove(const Region& region) {
    PINWATCH_ASSERT(regions != 0 && bytes >= region.pinned_bytes());
    *this = {regions - 1, bytes - region.pinned_bytes(), gpu_bytes - region.gpu_bytes()};
  }
};

}  // namespace pinwatch::cache
