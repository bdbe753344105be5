// The one way through a miss: plan, watch, index without keys, and make the missing keys.
//
// reserve() takes the first three steps on the requesting thread, because a new watch is right only
// for memory that the caller owns. complete() takes the last, on any thread. It is the same work as
// adding a domain to a cached region, so a miss may also join a region that lacks only keys.
#include "cache/cache.h"
#include "notifier/failed_registration.h"
#include "trace/trace.h"

namespace pinwatch::cache {

// Shows the trace a failure to register, as one of the backend that has refused. A ring pins for
// writing, whatever the rights.
int Cache::reported(CacheGuard& guard, const Request& request, int error) {
  if (guard.owns_lock()) guard.unlock();
  const bool is_refused = request.refused != 0 && !request.is_cancelled();
  if (error != -EFAULT && !is_refused) return error;
  notifier::FailedRegistration failure{trace::Kind::kPinned, error,
                                       (request.access & PINWATCH_LOCAL_WRITE) != 0};
  const Device* const device = is_refused ? &domains_.device(lowest_of(request.refused)) : nullptr;
  if (device != nullptr && device->ring >= 0) {
    failure = {trace::Kind::kIoUring, error, true, device->max_regions};
  }
  const iovec buffer{request.bytes.pointer(), request.bytes.size()};
  notifier::report(failure, {&buffer, 1});
  return error;
}

int Cache::acquire(Request& request, pinwatch_lease& lease) {
  if (hit(request, lease)) return 0;
  const Domains::Use use(domains_, request.domains);
  if (!request.narrow_to(use.got())) return -ENODEV;
  if (const int error = request.error_of_a_miss()) return error;
  const CallerState caller;
  const trace::Stopwatch stopwatch;
  Choices choices = planner_.choices_for(request);
  CacheGuard guard(lock_, std::defer_lock);
  if (const int error = reserve(guard, request, choices, lease)) {
    return reported(guard, request, error);
  }
  return complete(guard, request, choices, lease);
}

int Cache::reserve(CacheGuard& guard, const Request& request, Choices& choices,
                   pinwatch_lease& lease) {
  const Joinable joinable = choices.may_join ? joinable_for(request) : Joinable{};
  notifier::wait_for_events();  // so that the plan merges with no region whose pages are gone
  guard.lock();
  if (!request.is_in_statistics) ++counts_.misses;
  if (join(request, joinable, lease)) return 0;
  Region* const region = new_region(guard, choices.gpu);
  if (region == nullptr) return -ENOMEM;

  for (;;) {
    Plan plan = planner_.choose_extent(request, choices);
    guard.unlock();
    int error = planner_.watch_and_choose_kind(*region, request, choices, plan);
    // The module ignores the page faults of this thread, which may not be the one that pins. So
    // until a job's first pin, the module treats its region as it does an ODP one.
    if (error == 0 && (request.is_of_a_job() || plan.kind == PINWATCH_KIND_ODP)) {
      notifier::note_registered(*region, notifier::Paging::kOnDemand);
    }
    guard.lock();
    if (error == 0) {
      // Another job for these bytes may have come in between.
      const Joinable alike{joinable.pinned, plan.kind == PINWATCH_KIND_ODP && !is_adding_keys()};
      const bool has_joined =
          request.is_of_a_job() && choices.may_join && join(request, alike, lease);
      if (!has_joined && region->begin(plan, request)) break;
      error = has_joined ? 0 : -EAGAIN;
      guard.unlock();
      notifier::disarm(*region);
      guard.lock();
    }
    if (error != -EAGAIN) {
      pool_.give_back(region);
      return error;
    }
    choices.widest = next_after(plan.shape);
  }

  if (region->lifetime != Lifetime::kOneLease) add_to_index(*region);
  lease_counted(*region, request, lease);
  return 0;
}

// Where there is no memory for another, an idle region is evicted. Another thread's miss may take
// its place first.
Region* Cache::new_region(CacheGuard& guard, const Planner::GpuMemory& gpu) {
  Region* region = pool_.take(arena_);
  for (int attempt = 0; region == nullptr && attempt < 8; ++attempt) {
    reclaimer_.evict({1, 1});
    reclaimer_.reclaim(guard);
    region = pool_.take(arena_);
  }
  if (region == nullptr) return nullptr;
  region->set_cache(*this);
  region->memory = gpu.kind;
  region->device = gpu.device;
  return region;
}

void Cache::add_to_index(Region& region) {
  index_.insert(region);
  lru_.set_near_limit(ledger_.is_near_limits());
  if (region.is_paged()) has_paged_.store(true, std::memory_order_relaxed);
  has_unwatched_remote_keys_ |= region.is_remote() && region.lifetime == Lifetime::kUntilUnmapped;
  if (next_idle_check_ == sys::kNever && expires(region)) {
    next_idle_check_ = 0;
    worker::wake(*this);
  }
}

// This asks the backends, so it comes before the lock. Asking about ODP can start a trial of the
// device, which a cache that has no such region must not wait for.
Cache::Joinable Cache::joinable_for(const Request& request) {
  if (request.is_of_a_job()) may_lack_keys_.store(true, std::memory_order_relaxed);
  if (!may_lack_keys_.load(std::memory_order_relaxed) || is_adding_keys()) return {};
  if (request.is_owned()) return {.pinned = true};
  return {.pinned = domains_.may_keep_pins(request.domains),
          .paged = has_paged_.load(std::memory_order_relaxed) &&
                   domains_.can_page(request.domains, request.access)};
}

// Takes a counted lease on a region that serves the request except for its keys. Nobody waits for
// the first keys of a blocking call, whose backend may want a lock that the waiter holds. The new
// keys of an owned region are made from this request, so that must have its bytes, rights and
// memory.
bool Cache::join(const Request& request, Joinable joinable, pinwatch_lease& lease) {
  if (!joinable.pinned && !joinable.paged) return false;
  const size_t largest = domains_.max_region_bytes(request.domains);
  Region* const region = index_.find(request.bytes, [&](const Region& other) {
    return other.matches_but_for_keys(request) && other.can_count_lease_on(request.bytes) &&
           rights::serve(other.access, request.access) &&
           (!other.is_owned() || other.memory == request.memory) &&
           (other.is_of_a_job || other.table.domains() != 0) &&
           (other.is_paged() ? joinable.paged : joinable.pinned) &&
           (other.shape == Shape::kAddressSpace ? domains_.have_implicit_odp(request.domains)
                                                : other.length <= largest);
  });
  if (region == nullptr || !usable_under_lock(*region, request.bytes)) return false;
  lease_counted(*region, request, lease);
  return true;
}

// After a failure the caller hears why its pages could not be pinned, if that was tried.
int Cache::complete(CacheGuard& guard, Request& request, Choices& choices, pinwatch_lease& lease) {
  const bool has_domains = request.narrow_to(request.domains & domains_.open());
  request.is_in_statistics = true;
  for (int error = 0;;) {
    Region& region = *region_of(lease);
    const int result = has_domains ? add_keys(guard, region, request, choices.gpu) : -ENODEV;
    if (guard.owns_lock()) guard.unlock();
    if (result == 0) break;
    if (error == 0 || !region.is_paged()) error = result;
    const bool may_succeed = has_domains && planner_.rule_out(region, request, choices);
    release(lease);
    if (!may_succeed) return reported(guard, request, error);
    if (const int refusal = reserve(guard, request, choices, lease)) {
      return reported(guard, request, refusal == -EOPNOTSUPP ? error : refusal);
    }
  }
  prefetch(request, lease);
  return 0;
}

}  // namespace pinwatch::cache
