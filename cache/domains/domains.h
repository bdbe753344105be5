#pragma once

#include <optional>

#include "base/function_ref.h"
#include "cache/domains/domain_set.h"
#include "cache/domains/fresh_keys.h"
#include "cache/domains/progress.h"

namespace pinwatch::cache {

// A cache's backends. It is in the part of the handle that a child inherits.
struct Devices {
  std::array<Device, kMostDomains> by_number{};
  DomainSet present = 0;  // includes one whose removal has begun
};

// The domains of a cache. Each counts its users: its keys, and the calls that may reach its
// backend. A removal closes the domain to new users, and ends when it has none. It must be built in
// zeroed memory.
class Domains {
 public:
  // Keeps those of some domains that are open from being removed.
  class Use : Immovable {
   public:
    Use(Domains& all, DomainSet wanted);
    ~Use() { all_.remove_user(got_); }
    [[nodiscard]] DomainSet got() const { return got_; }

   private:
    Domains& all_;
    DomainSet got_;
  };

  Domains(const Setup& setup, Devices& devices);

  // Its load pairs with the stores in add() and begin_removal().
  [[nodiscard]] DomainSet open() const { return open_.load(); }

  // A number is used again after a removal. added_by() leaves out the domains that are newer than
  // an earlier result of additions().
  [[nodiscard]] uint64_t additions() const { return additions_.load(); }
  [[nodiscard]] DomainSet added_by(uint64_t additions, DomainSet set) const;

  // The caller lets only one thread at a time call these.
  int add(const Device& device);
  [[nodiscard]] DomainSet present() const { return devices_.present; }
  void begin_removal(size_t domain) { open_ &= ~only(domain); }
  [[nodiscard]] bool has_users(size_t domain) const { return users_[domain].load() != 0; }
  // For a domain with no users. It closes the backend. After an error the domain stays
  // present, with the keys that the backend has refused.
  int end_removal(size_t domain);

  // All the rest is for domains that the caller is a user of.
  void add_user(DomainSet set);
  void remove_user(DomainSet set);
  [[nodiscard]] const Device& device(size_t domain) const { return devices_.by_number[domain]; }
  [[nodiscard]] FreshKeys& keys(size_t domain) { return *keys_[domain]; }
  [[nodiscard]] const FreshKeys& keys(size_t domain) const { return *keys_[domain]; }

  // Each says what holds for all of the set. The last three call the backends.
  [[nodiscard]] bool all_of(DomainSet set, FunctionRef<bool(const Device&)> holds) const;
  [[nodiscard]] size_t least(size_t most, DomainSet set, size_t Device::*limit) const;
  [[nodiscard]] size_t max_region_bytes(DomainSet set) const {
    return least(setup_.max_region_bytes, set, &Device::max_region_bytes);
  }
  [[nodiscard]] bool have_implicit_odp(DomainSet set) const;
  [[nodiscard]] bool may_keep_pins(DomainSet set) const;
  [[nodiscard]] bool can_page(DomainSet set, uint32_t access) const;
  void prefetch(size_t domain, const pinwatch_region& region, Range bytes);

  // Whether the caller is a backend's deregister, which must not wait for deregistrations.
  [[nodiscard]] bool is_in_deregister() { return in_deregister_.find() != nullptr; }
  // Needs no Use, and also visits the domains whose removal has begun or failed.
  void for_each_present(FunctionRef<void(FreshKeys&)> visit);

  Progress progress;

 private:
  std::atomic<DomainSet> open_{0};  // begin_removal() pairs with Use()
  const Setup& setup_;
  Devices& devices_;
  alignas(64) std::atomic<DomainSet> cannot_prefetch_{0};  // relaxed
  std::array<std::atomic<size_t>, kMostDomains> users_{};  // Use() pairs with has_users()
  std::atomic<DomainSet> visitable_{0};  // for_each_present() pairs with end_removal(), for both
  std::array<std::atomic<size_t>, kMostDomains> visitors_{};
  std::atomic<uint64_t> additions_{0};  // add() pairs with added_by(), for this and the next
  std::array<std::atomic<uint64_t>, kMostDomains> added_as_{};
  PerThread<bool> in_deregister_;
  std::array<std::optional<FreshKeys>, kMostDomains> keys_;
};

}  // namespace pinwatch::cache
