// Makes a grant, and undoes it once it is fenced.
#include <cerrno>

#include "cache/rights.h"
#include "grants/client.h"
#include "grants/pool.h"

namespace pinwatch::grants {
namespace {

int pin_pages(pinwatch_cache& cache, const pinwatch_grant_request& request, pinwatch_method method,
              pinwatch_lease& lease) {
  pinwatch_acquire_options options{};
  options.size = sizeof(options);
  uint32_t access = PINWATCH_LOCAL_WRITE;
  if (is_window(method)) {
    access =
        (cache::rights::with_implied(request.access) & PINWATCH_LOCAL_WRITE) | PINWATCH_WINDOW_BIND;
  } else if (method == PINWATCH_METHOD_REGISTRATION) {
    access = request.access != 0 ? request.access : uint32_t{PINWATCH_REMOTE_WRITE};
    options.flags = PINWATCH_BYPASS_CACHE;
  }
  return pinwatch_acquire_ex(&cache, request.address, request.length, access, &options, &lease);
}

}  // namespace

// A grant needs a watch of its own, because its region's also fires for a neighbour, and for a call
// that then fails.
int Grant::watch(Stack& unmapped) {
  set_owner(&unmapped);
  lost_ = false;
  const int error = cache::arm_guard(*this, bytes, lease.region, memory,
                                     cache::region_of(lease)->pins_host_memory());
  // A backend may take addresses that are not mapped, and so cannot be unmapped.
  return error == -EOPNOTSUPP || error == -EFAULT ? 0 : error;
}

bool Grant::changed(const notifier::Change& change, bool /*first*/) {
  if (!change.takes_pages(memory.in_a_file) || std::exchange(lost_, true)) return false;
  in_stack.store(true);
  static_cast<Stack*>(Watch::owner())->push(*this);
  worker::wake();
  return true;
}

trace::Registration Grant::describe() const {
  return {.range = bytes, .rkey = rkey, .kind = trace::Kind::kGrant, .revoked = true};
}

GrantPool::GrantPool(pinwatch_cache& handle, const PoolSetup& setup)
    : handle_(handle), setup_(setup) {
  counts_.method = setup.options.method;
}

GrantPool::CallLock::CallLock(GrantPool& pool) : lock_guard(pool.lock_), pool_(pool) {
  pool.collect_unmapped();
}

GrantPool::CallLock::~CallLock() {
  const sys::Nanos due = pool_.next_run();
  if (due >= pool_.scheduled_) return;
  pool_.scheduled_ = due;
  worker::wake();
}

// iWARP takes only a region's key for a sink, and user space has no cheaper way to get a new one.
pinwatch_method GrantPool::method_for(const pinwatch_grant_request& request) const {
  if ((request.flags & PINWATCH_GRANT_READ_SINK) != 0) {
    return (setup_.backend.capabilities & PINWATCH_DEVICE_REMOTE_SINK) != 0
               ? PINWATCH_METHOD_REGISTRATION
               : PINWATCH_METHOD_LOCAL;
  }
  return request.qp != nullptr && request.length <= kLongestWindow
             ? static_cast<pinwatch_method>(setup_.options.method)
             : PINWATCH_METHOD_REGISTRATION;
}

int GrantPool::grant(const pinwatch_grant_request& request, pinwatch_granted& granted) {
  int error = 0;
  const auto settled = [&] { return (error = try_grant(request, granted)) != -ENOKEY; };
  if (settled() || (request.flags & PINWATCH_GRANT_WAIT) == 0) return error;
  // By then every key has left quarantine, and only active grants can be in the way.
  const sys::Nanos deadline = sys::now() + 2 * cache_.quarantine().duration() + sys::kSecond;
  do {
    if (setup_.options.progress != nullptr) {
      setup_.options.progress(setup_.options.progress_argument);
    }
    sys::sleep_for(sys::kMillisecond);
  } while (!settled() && sys::now() < deadline);
  return error;
}

int GrantPool::try_grant(const pinwatch_grant_request& request, pinwatch_granted& granted) {
  const pinwatch_method method = method_for(request);
  pinwatch_lease lease{};
  if (const int error = pin_pages(handle_, request, method, lease)) return error;

  const CallLock lock(*this);
  int error = admit(request);
  Grant* grant = error == 0 ? create_grant(request, lease) : nullptr;
  if (grant == nullptr) {
    pinwatch_release(&lease);
    return error != 0 ? error : -ENOMEM;
  }
  pinwatch_chain requests{};
  // Nothing can take a local key from a READ that is under way.
  if (method != PINWATCH_METHOD_LOCAL) error = grant->watch(unmapped_);
  if (error == 0 && is_window(method)) {
    error = windows_.take(grant->window);
    // Closing the revoked ones makes room for windows with another index.
    if (error == -ENOKEY && revoked_.any_waiting() && counts_.parked == 0) {
      fence_all_now();
      error = windows_.take(grant->window);
    }
    if (error == 0) error = grant->revoked() ? -EAGAIN : bind(*grant, requests);
  } else if (error == 0 && method == PINWATCH_METHOD_REGISTRATION) {
    grant->rkey = grant->lease.region->rkey;
  }
  if (error != 0) {
    destroy_grant(*grant);
    return error;
  }
  if (grant->rkey != 0) by_key_.insert(*grant, grant->rkey);
  ++counts_.grants;
  grant->event = {PINWATCH_GRANT_FENCED, 0,
                  request.owner,         Index<Grant, ById>::number_of(*grant),
                  request.cookie,        request.address,
                  request.length,        {}};

  const bool invalidates = grant->is_sink && method == PINWATCH_METHOD_REGISTRATION &&
                           setup_.backend.read_with_invalidate != 0;
  granted = {.id = grant->event.id,
             .rkey = grant->rkey,
             .lkey = grant->lease.region->lkey,
             .method = method,
             .read_opcode = invalidates ? static_cast<uint32_t>(setup_.backend.read_with_invalidate)
                                        : uint32_t{IBV_WR_RDMA_READ},
             .chain = requests,
             .reserved = {}};
  return 0;
}

int GrantPool::admit(const pinwatch_grant_request& request) {
  const auto full = [&] {
    return counts_.active + counts_.dirty + counts_.spent >= setup_.options.max_grants;
  };
  if (full()) fence_all_now();
  if (request.owner != 0 && owners_.find_living(request.owner) == nullptr) return -ESRCH;
  if (has_failed(request.qp)) return -ENOTCONN;
  return full() ? -ENOSPC : 0;
}

// Takes the lease over. Null if there is no memory.
Grant* GrantPool::create_grant(const pinwatch_grant_request& request, pinwatch_lease& lease) {
  Pin* pin = pins_.find(address_of(lease.region));
  if (pin == nullptr && (pin = pins_.add(address_of(lease.region), arena_)) != nullptr) {
    pin->bytes = cache::region_of(lease)->page_bytes();
  }
  Queue* queue = queue_of(request.qp);
  if (queue == nullptr && (queue = queues_.add(address_of(request.qp), arena_)) != nullptr) {
    queue->pair = request.qp;
    queue->number = request.qp != nullptr ? request.qp->qp_num : 0;
  }
  Grant* const made = pin != nullptr && queue != nullptr ? spare_grants_.take(arena_) : nullptr;
  if (made == nullptr) {
    if (pin != nullptr) count_holders(*pin, 0, 0);
    if (queue != nullptr) drop_if_unused(*queue);
    return nullptr;
  }
  Grant& grant = *made;
  static_cast<GrantFields&>(grant) = {
      .bytes = Range::clamped(address_of(request.address), request.length),
      .access = request.access,
      .method = method_for(request),
      .is_sink = (request.flags & PINWATCH_GRANT_READ_SINK) != 0,
      .lease = std::exchange(lease, {}),
      .pin = pin,
      .queue = queue,
      .holder = request.owner == 0 ? nullptr : owners_.find_living(request.owner)};
  grant.event = {};
  by_id_.insert(grant, ++last_id_);
  count_holders(*pin, 1, 0);
  ++queue->grants;
  if (grant.holder != nullptr) ++grant.holder->grants;
  ++counts_.active;
  return &grant;
}

// Its key does not work, or was never given out. It is in no GrantList.
void GrantPool::destroy_grant(Grant& grant) {
  notifier::disarm(grant);
  if (grant.in_stack.load()) collect_unmapped();
  if (grant.revoked()) {
    revoked_.remove(grant);
    if (grant.rkey != 0) by_key_.remove(grant);
    count_holders(*grant.pin, 0, -1);
  } else {
    --counts_.active;
    count_holders(*grant.pin, -1, 0);
  }
  by_id_.remove(grant);
  if (grant.window != nullptr) windows_.give_back(*grant.window);
  pinwatch_release(&grant.lease);
  --grant.queue->grants;
  drop_if_unused(*grant.queue);
  grant.event.end = grant.end;
  if (grant.event.cookie != 0) queue_event(grant);
  if (grant.holder != nullptr) {
    --grant.holder->grants;
    if (owners_.retire_if_done(*grant.holder)) queue_event(*grant.holder);
  }
  if (grant.event.cookie == 0) spare_grants_.give_back(&grant);
}

void GrantPool::queue_event(Notice& notice) {
  unread_.append(notice);
  descriptor_.show(unread_.empty());
}

void GrantPool::drop_if_unused(Queue& queue) {
  if (queue.grants == 0 && !queue.failed) queues_.erase(queue);
}

void GrantPool::count_holders(Pin& pin, int active, int revoked) {
  counts_.unused_bytes -= pin.unused_bytes();
  pin.active += static_cast<size_t>(active);
  pin.revoked += static_cast<size_t>(revoked);
  counts_.unused_bytes += pin.unused_bytes();
  if (pin.active + pin.revoked == 0) pins_.erase(pin);
}

// The grant is null if it has been fenced.
int GrantPool::find_grant(uint64_t id, Grant*& grant) const {
  grant = by_id_.find(id);
  return id != 0 && id <= last_id_ ? 0 : -ENOENT;
}

int GrantPool::state_of(uint64_t id) {
  notifier::wait_for_events();
  const CallLock lock(*this);
  Grant* grant = nullptr;
  if (const int error = find_grant(id, grant)) return error;
  if (grant == nullptr) return PINWATCH_FENCED;
  return grant->revoked() ? PINWATCH_REVOKED : PINWATCH_ACTIVE;
}

int GrantPool::add_owner(uint64_t name, int pid) {
  const CallLock lock(*this);
  return owners_.add(name, pid, arena_);
}

bool GrantPool::next_event(pinwatch_pool_event& event) {
  const CallLock lock(*this);
  Notice* const notice = unread_.take_first();
  descriptor_.show(unread_.empty());
  if (notice == nullptr) return false;
  event = notice->event;
  if (event.type == PINWATCH_OWNER_GONE) owners_.forget(static_cast<Owner&>(*notice));
  if (event.type == PINWATCH_GRANT_FENCED) spare_grants_.give_back(static_cast<Grant*>(notice));
  return true;
}

pinwatch_pool_counters GrantPool::counters() {
  notifier::wait_for_events();
  const CallLock lock(*this);
  return counts_;
}

}  // namespace pinwatch::grants
