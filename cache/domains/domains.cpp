#include "cache/domains/domains.h"

#include <sys/sysinfo.h>

#include <cerrno>

#include "runtime/fork_pins.h"

namespace pinwatch::cache {

size_t share_of_keys(size_t of_the_card) {
  if (of_the_card == 0) return SIZE_MAX;  // the card does not say
  return std::max<size_t>(of_the_card / 2 / static_cast<size_t>(get_nprocs()), 1);
}

// A use counts itself and then checks that the domain is open. A removal does the opposite.
Domains::Use::Use(Domains& all, DomainSet wanted) : all_(all), got_(wanted & all.open()) {
  all.add_user(got_);
  const DomainSet closed = got_ & ~all.open();
  all.remove_user(closed);
  got_ &= ~closed;
}

Domains::Domains(const Setup& setup, Devices& devices) : setup_(setup), devices_(devices) {
  if (setup.has_manual_progress) progress.make_manual();
  for_each_domain(devices.present, [&](size_t domain) {
    if (device(domain).serves_one_thread) progress.make_manual();
    keys_[domain].emplace(setup, device(domain), in_deregister_);
  });
  visitable_.store(devices.present);
  open_.store(devices.present);
}

int Domains::add(const Device& device) {
  const size_t domain = lowest_of(~devices_.present);
  if (domain >= kMostDomains) return -ENOSPC;
  if (device.serves_one_thread) progress.make_manual();
  devices_.by_number[domain] = device;
  keys_[domain].emplace(setup_, devices_.by_number[domain], in_deregister_);
  devices_.present |= only(domain);
  cannot_prefetch_.fetch_and(~only(domain), std::memory_order_relaxed);
  added_as_[domain].store(++additions_);
  visitable_ |= only(domain);
  open_ |= only(domain);
  return static_cast<int>(domain);
}

DomainSet Domains::added_by(uint64_t additions, DomainSet set) const {
  for_each_domain(set, [&](size_t domain) {
    if (added_as_[domain].load() > additions) set &= ~only(domain);
  });
  return set;
}

int Domains::end_removal(size_t domain) {
  visitable_ &= ~only(domain);
  sys::poll_until(sys::kNever, [&] { return visitors_[domain].load() == 0; });
  if (const int error = keys(domain).unpark_all()) {
    visitable_ |= only(domain);
    return error;
  }
  devices_.present &= ~only(domain);
  keys_[domain].reset();
  device(domain).close();
  return 0;
}

void Domains::add_user(DomainSet set) {
  for_each_domain(set, [&](size_t domain) { ++users_[domain]; });
}

void Domains::remove_user(DomainSet set) {
  for_each_domain(set, [&](size_t domain) { --users_[domain]; });
}

bool Domains::all_of(DomainSet set, FunctionRef<bool(const Device&)> holds) const {
  bool all = true;
  for_each_domain(set, [&](size_t domain) { all = all && holds(device(domain)); });
  return all;
}

size_t Domains::least(size_t most, DomainSet set, size_t Device::*limit) const {
  for_each_domain(set, [&](size_t domain) { most = std::min(most, device(domain).*limit); });
  return most;
}

bool Domains::have_implicit_odp(DomainSet set) const {
  return all_of(set, [](const Device& one) { return one.backend.has_implicit_odp != 0; });
}

// With manual progress nothing can unpin the idle regions before a fork.
bool Domains::may_keep_pins(DomainSet set) const {
  if (progress.is_manual() && !fork_pins::heap_survives_extra_pins()) return false;
  return all_of(
      set, [](const Device& one) { return one.may_keep_pins == nullptr || one.may_keep_pins(); });
}

bool Domains::can_page(DomainSet set, uint32_t access) const {
  return setup_.odp != PINWATCH_ODP_OFF && all_of(set, [&](const Device& one) {
           const pinwatch_backend& backend = one.backend;
           return backend.supports_odp != nullptr &&
                  backend.supports_odp(backend.context, access) != 0;
         });
}

// A prefetch is only advice: the transfer faults the pages in anyway.
void Domains::prefetch(size_t domain, const pinwatch_region& region, Range bytes) {
  const pinwatch_backend& backend = device(domain).backend;
  if (backend.prefetch != nullptr &&
      (cannot_prefetch_.load(std::memory_order_relaxed) & only(domain)) == 0 &&
      as_error(backend.prefetch(backend.context, &region, bytes.pointer(), bytes.size())) ==
          -EOPNOTSUPP) {
    cannot_prefetch_.fetch_or(only(domain), std::memory_order_relaxed);
  }
}

void Domains::for_each_present(FunctionRef<void(FreshKeys&)> visit) {
  for_each_domain(visitable_.load(), [&](size_t domain) {
    ++visitors_[domain];
    if ((visitable_.load() & only(domain)) != 0) visit(keys(domain));
    --visitors_[domain];
  });
}

}  // namespace pinwatch::cache
