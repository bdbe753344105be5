// Makes a grant, and undoes it once it is fenced.
#include <cerrno>

#include "cache/grants/pool.h"
#include "cache/handle.h"

namespace pinwatch::cache::grants {
namespace {

int pin_pages(pinwatch_cache& cache, const pinwatch_grant_request& request, pinwatch_method method,
              pinwatch_lease& lease) {
  pinwatch_acquire_options options{sizeof(options), 0, nullptr};
  uint32_t access = PINWATCH_LOCAL_WRITE;
  if (is_window(method)) {
    access = (rights::with_implied(request.access) & PINWATCH_LOCAL_WRITE) | PINWATCH_WINDOW_BIND;
  } else if (method == PINWATCH_METHOD_REGISTRATION) {
    access = request.access != 0 ? request.access : uint32_t{PINWATCH_REMOTE_WRITE};
    options.flags = PINWATCH_BYPASS_CACHE;
  }
  return pinwatch_acquire_ex(&cache, request.address, request.length, access, &options, &lease);
}

// Takes a record from its pool when it is wanted, and gives it back unless it is kept.
template <class T>
class Spare {
 public:
  Spare(Pool<T>& pool, Arena& arena, bool wanted = true)
      : pool_(pool), record_(wanted ? pool.take(arena) : nullptr), ok_(!wanted || record_) {}
  ~Spare() {
    if (record_ != nullptr) pool_.give_back(record_);
  }
  Spare(const Spare&) = delete;
  Spare& operator=(const Spare&) = delete;

  [[nodiscard]] bool ok() const { return ok_; }
  T* keep() { return std::exchange(record_, nullptr); }

 private:
  Pool<T>& pool_;
  T* record_;
  bool ok_;
};

}  // namespace

GrantPool::GrantPool(pinwatch_cache& cache, const PoolSetup& setup)
    : cache_(cache), quarantine_(cache.get().quarantine()), setup_(setup) {
  counts_.method = setup.options.method;
}

GrantPool::Visit::Visit(GrantPool& pool) : Guard(pool.lock_), pool_(pool) {
  pool.collect_unmapped();
}

GrantPool::Visit::~Visit() {
  const sys::Nanos due = pool_.next_duty();
  if (due >= pool_.scheduled_) return;
  pool_.scheduled_ = due;
  janitor::wake();
}

// iWARP takes only a region's key for a sink, and user space has no cheaper way to get a new one.
pinwatch_method GrantPool::method_for(const pinwatch_grant_request& request) const {
  if ((request.flags & PINWATCH_GRANT_READ_SINK) != 0) {
    return (setup_.backend.capabilities & PINWATCH_DEVICE_REMOTE_SINK) != 0
               ? PINWATCH_METHOD_REGISTRATION
               : PINWATCH_METHOD_LOCAL;
  }
  // mlx5 refuses to bind a longer window, and no attribute of a device says so.
  constexpr size_t kLongestWindow = size_t{2} << 30;
  return request.qp != nullptr && request.length <= kLongestWindow
             ? static_cast<pinwatch_method>(setup_.options.method)
             : PINWATCH_METHOD_REGISTRATION;
}

int GrantPool::grant(const pinwatch_grant_request& request, pinwatch_granted& granted) {
  int error = 0;
  const auto settled = [&] { return (error = try_grant(request, granted)) != -ENOKEY; };
  if (settled() || (request.flags & PINWATCH_GRANT_WAIT) == 0) return error;
  // By then every key has left quarantine, and only active grants can be in the way.
  const sys::Nanos deadline = sys::now() + 2 * quarantine_.duration() + sys::kSecond;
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
  if (const int error = pin_pages(cache_, request, method, lease)) return error;

  const Visit visit(*this);
  int error = admit(request);
  Grant* grant = error == 0 ? enlist(request, lease) : nullptr;
  if (grant == nullptr) {
    pinwatch_release(&lease);
    return error != 0 ? error : -ENOMEM;
  }
  pinwatch_chain requests{};
  if (is_window(method)) {
    error = windows_.take(grant->window);
    // Closing the revoked ones makes room for windows with another index.
    if (error == -ENOKEY && waiting_ != 0 && counts_.parked == 0) {
      fence_all_now();
      error = windows_.take(grant->window);
    }
    if (error == 0) error = bind(*grant, requests);
  } else if (method == PINWATCH_METHOD_REGISTRATION) {
    grant->rkey = grant->lease.region->rkey;
  }
  if (error != 0) {
    if (grant->notice != nullptr) spare_notices_.give_back(std::exchange(grant->notice, nullptr));
    dissolve(*grant);
    return error;
  }
  if (grant->rkey != 0) by_key_.insert(*grant, grant->rkey);
  // Nothing can take a local key from a READ that is under way.
  if (method != PINWATCH_METHOD_LOCAL) grant->watch(unmapped_);
  ++counts_.grants;

  const bool invalidates = grant->is_sink && method == PINWATCH_METHOD_REGISTRATION &&
                           setup_.backend.read_with_invalidate != 0;
  granted = {.id = Index<Grant, ById>::number_of(*grant),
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
  if (request.owner != 0) {
    const Owner* owner = owners_.find(request.owner);
    if (owner == nullptr || owner->gone) return -ESRCH;
  }
  if (has_failed(request.qp)) return -ENOTCONN;
  return full() ? -ENOSPC : 0;
}

// Takes the lease over. Null if there is no memory.
Grant* GrantPool::enlist(const pinwatch_grant_request& request, pinwatch_lease& lease) {
  Pin* pin = pins_.find(address_of(lease.region));
  Queue* queue = queue_of(request.qp);
  Spare new_grant(spare_grants_, arena_);
  Spare new_pin(spare_pins_, arena_, pin == nullptr);
  Spare new_queue(spare_queues_, arena_, queue == nullptr);
  Spare notice(spare_notices_, arena_, request.cookie != 0);
  if (!new_grant.ok() || !new_pin.ok() || !new_queue.ok() || !notice.ok()) return nullptr;
  if (pin == nullptr) {
    *(pin = new_pin.keep()) = {};
    pin->bytes = static_cast<const Region*>(lease.region)->pinned_bytes();
    pins_.insert(*pin, address_of(lease.region));
  }
  if (queue == nullptr) {
    *(queue = new_queue.keep()) = {};
    queue->pair = request.qp;
    queue->number = request.qp != nullptr ? request.qp->qp_num : 0;
    queues_.insert(*queue, address_of(request.qp));
  }
  Grant& grant = *new_grant.keep();
  static_cast<GrantFields&>(grant) = {
      .bytes = Range::clamped(address_of(request.address), request.length),
      .access = request.access,
      .method = method_for(request),
      .is_sink = (request.flags & PINWATCH_GRANT_READ_SINK) != 0,
      .lease = std::exchange(lease, {}),
      .pin = pin,
      .queue = queue,
      .holder = owners_.find(request.owner),
      .notice = notice.keep()};
  by_id_.insert(grant, ++last_id_);
  if (grant.notice != nullptr) {
    grant.notice->event = {
        PINWATCH_GRANT_FENCED, 0, request.owner, last_id_, request.cookie, request.address,
        request.length,        {}};
  }
  count_holders(*pin, 1, 0);
  ++queue->grants;
  if (grant.holder != nullptr) ++grant.holder->grants;
  ++counts_.active;
  return &grant;
}

// Its key does not work, or was never handed out. It is in no stage.
void GrantPool::dissolve(Grant& grant) {
  notifier::disarm(grant);
  if (grant.in_stack.load()) collect_unmapped();
  if (grant.revoked()) {
    (grant.spent ? spent_ : dirty_).remove(grant);
    --(grant.spent ? counts_.spent : counts_.dirty);
    if (grant.rkey != 0) by_key_.remove(grant);
    count_holders(*grant.pin, 0, -1);
  } else {
    --counts_.active;
    count_holders(*grant.pin, -1, 0);
  }
  by_id_.remove(grant);
  if (grant.window != nullptr) windows_.give_back(*grant.window);
  pinwatch_release(&grant.lease);
  if (Queue& queue = *grant.queue; --queue.grants == 0 && !queue.failed) {
    queues_.remove(queue);
    spare_queues_.give_back(&queue);
  }
  if (grant.notice != nullptr) {
    grant.notice->event.end = grant.end;
    tell(*grant.notice);
  }
  if (grant.holder != nullptr) {
    --grant.holder->grants;
    report_if_done(*grant.holder);
  }
  spare_grants_.give_back(&grant);
}

void GrantPool::count_holders(Pin& pin, int active, int revoked) {
  counts_.unused_bytes -= pin.unused_bytes();
  pin.active += static_cast<size_t>(active);
  pin.revoked += static_cast<size_t>(revoked);
  counts_.unused_bytes += pin.unused_bytes();
  if (pin.active + pin.revoked != 0) return;
  pins_.remove(pin);
  spare_pins_.give_back(&pin);
}

// The grant is null if it has been fenced.
int GrantPool::find_grant(uint64_t id, Grant*& grant) const {
  grant = by_id_.find(id);
  return id != 0 && id <= last_id_ ? 0 : -ENOENT;
}

int GrantPool::state_of(uint64_t id) {
  notifier::settle();
  const Visit visit(*this);
  Grant* grant = nullptr;
  if (const int error = find_grant(id, grant)) return error;
  if (grant == nullptr) return PINWATCH_FENCED;
  return grant->revoked() ? PINWATCH_REVOKED : PINWATCH_ACTIVE;
}

pinwatch_pool_counters GrantPool::counters() {
  notifier::settle();
  const Visit visit(*this);
  return counts_;
}

}  // namespace pinwatch::cache::grants
