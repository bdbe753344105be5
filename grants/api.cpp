// The C interface of grants.
#include <pinwatch/grants.h>

#include <cerrno>
#include <memory>

#include "base/sized_struct.h"
#include "cache/rights.h"
#include "grants/pool.h"

using namespace pinwatch;          // NOLINT(google-build-using-namespace)
using namespace pinwatch::grants;  // NOLINT(google-build-using-namespace)

struct pinwatch_pool {
  pinwatch_pool(pinwatch_cache& handle, const PoolSetup& setup) : pool(handle, setup) {}

  [[nodiscard]] bool inherited() const { return fork_generation != notifier::fork_generation(); }

  const uint32_t fork_generation = notifier::fork_generation();
  GrantPool pool;
};

namespace {

int choose_method(PoolSetup& setup) {
  const pinwatch_window_backend& backend = setup.backend;
  const bool has_type_1 = (backend.capabilities & PINWATCH_DEVICE_WINDOW_1) != 0;
  const bool has_type_2 = (backend.capabilities & PINWATCH_DEVICE_WINDOW_2) != 0;
  const bool has_callbacks = backend.open_window != nullptr && backend.close_window != nullptr &&
                             (!has_type_1 || backend.bind_window_1 != nullptr);
  if ((has_type_1 || has_type_2) && !has_callbacks) return -EINVAL;
  const bool can_use_type_1 = has_type_1 && backend.max_binds != 1;
  switch (uint32_t& method = setup.options.method) {
    case PINWATCH_METHOD_BEST:
      method = can_use_type_1 ? PINWATCH_METHOD_WINDOW_1 : PINWATCH_METHOD_REGISTRATION;
      if (has_type_2) method = PINWATCH_METHOD_WINDOW_2;
      return 0;
    case PINWATCH_METHOD_WINDOW_2:
      return has_type_2 ? 0 : -EOPNOTSUPP;
    case PINWATCH_METHOD_WINDOW_1:
      return can_use_type_1 ? 0 : -EOPNOTSUPP;
    case PINWATCH_METHOD_REGISTRATION:
      return 0;
    default:
      return -EINVAL;
  }
}

int read_setup(const cache::Cache& over, const pinwatch_pool_options* theirs, PoolSetup& setup) {
  constexpr uint32_t kCapabilities =
      PINWATCH_DEVICE_WINDOW_1 | PINWATCH_DEVICE_WINDOW_2 | PINWATCH_DEVICE_REMOTE_SINK;
  pinwatch_pool_options& options = setup.options;
  if (const int error = copy_in(theirs, sizeof(options), options)) return error;
  if (const int error = copy_in(options.backend, sizeof(setup.backend), setup.backend)) {
    return error;
  }
  if (options.wr_id_tag > UINT16_MAX || options.max_requests == 1 ||
      options.max_requests > INT_MAX || (setup.backend.capabilities & ~kCapabilities) != 0 ||
      setup.backend.read_with_invalidate > UINT32_MAX) {
    return -EINVAL;
  }
  const cache::Device* const device = over.first_device();
  if (device == nullptr) return -ENODEV;
  if (over.has_manual_progress()) return -EOPNOTSUPP;  // the worker thread fences grants
  if (options.backend == nullptr && device->protection_domain != nullptr) {
    use_verbs(device->protection_domain, setup.backend);
  }
  options.max_grants = value_or<size_t>(options.max_grants, 1024);
  options.max_windows = value_or<size_t>(options.max_windows, 65536);
  options.max_requests = value_or<uint32_t>(options.max_requests, 64);
  options.idle_ms = value_or<uint32_t>(options.idle_ms, 10000);
  options.patience_ms = value_or<uint32_t>(options.patience_ms, 1000);
  options.wr_id_tag = value_or<uint64_t>(options.wr_id_tag, 0xfe77);
  setup.max_unused_bytes = std::max<size_t>(over.setup().max_pinned_bytes / 4, 1);
  return choose_method(setup);
}

bool is_valid(const pinwatch_grant_request& request) {
  const bool is_sink = (request.flags & PINWATCH_GRANT_READ_SINK) != 0;
  return Range::checked(request.address, request.length) && is_sink == (request.access == 0) &&
         (request.access & ~cache::rights::kRemote) == 0 &&
         (request.flags & ~uint32_t{PINWATCH_GRANT_WAIT | PINWATCH_GRANT_READ_SINK}) == 0;
}

template <class Work>
int with(pinwatch_pool* pool, Work work) {
  if (pool == nullptr) return -EINVAL;
  if (pool->inherited()) return -ESTALE;
  const CallerState caller;
  return work(pool->pool);
}

}  // namespace

extern "C" {

PINWATCH_EXPORT int pinwatch_pool_open(pinwatch_cache* cache, const pinwatch_pool_options* options,
                                       pinwatch_pool** pool) {
  if (pool == nullptr) return -EINVAL;
  *pool = nullptr;
  if (const int error = cache::check(cache)) return error;
  const CallerState caller;
  PoolSetup setup;
  if (const int error = read_setup(cache->get(), options, setup)) return error;
  std::unique_ptr<pinwatch_pool> opened(new (std::nothrow) pinwatch_pool(*cache, setup));
  if (opened == nullptr) return -ENOMEM;
  if (opened->pool.descriptor() < 0) return opened->pool.descriptor();
  worker::add(opened->pool);
  notifier::want_confirmations();
  ++cache->get().pools;
  *pool = opened.release();
  return 0;
}

PINWATCH_EXPORT int pinwatch_pool_close(pinwatch_pool* pool) {
  if (pool != nullptr && pool->inherited()) {
    pool->pool.drop_descriptor();  // a thread that no longer exists may have been changing the rest
    return 0;
  }
  if (const int error = with(pool, [](GrantPool& open) { return open.close(); })) return error;
  delete pool;
  return 0;
}

PINWATCH_EXPORT int pinwatch_grant(pinwatch_pool* pool, const pinwatch_grant_request* request,
                                   pinwatch_granted* grant) {
  if (grant == nullptr) return -EINVAL;
  *grant = {};
  pinwatch_grant_request known;
  if (const int error = copy_in(request, sizeof(known), known)) return error;
  if (!is_valid(known)) return -EINVAL;
  return with(pool, [&](GrantPool& open) { return open.grant(known, *grant); });
}

PINWATCH_EXPORT int pinwatch_revoke(pinwatch_pool* pool, uint64_t id) {
  return with(pool, [&](GrantPool& open) { return open.revoke(id); });
}

PINWATCH_EXPORT int pinwatch_grant_state(pinwatch_pool* pool, uint64_t id) {
  return with(pool, [&](GrantPool& open) { return open.state_of(id); });
}

PINWATCH_EXPORT int pinwatch_fence_grant(pinwatch_pool* pool, uint64_t id) {
  return with(pool, [&](GrantPool& open) { return open.fence(id); });
}

PINWATCH_EXPORT int pinwatch_begin_fence(pinwatch_pool* pool, ibv_qp* qp, uint64_t id,
                                         pinwatch_chain* chain) {
  if (chain != nullptr) *chain = {};
  if (qp == nullptr || chain == nullptr) return -EINVAL;
  return with(pool, [&](GrantPool& open) { return open.begin_fence(qp, id, *chain); });
}

PINWATCH_EXPORT int pinwatch_completed(pinwatch_pool* pool, const ibv_wc* completion) {
  if (completion == nullptr) return -EINVAL;
  return with(pool, [&](GrantPool& open) { return open.completed(*completion); });
}

PINWATCH_EXPORT int pinwatch_refused(pinwatch_pool* pool, const ibv_send_wr* request) {
  if (request == nullptr) return -EINVAL;
  return with(pool, [&](GrantPool& open) { return open.refused(*request); });
}

PINWATCH_EXPORT int pinwatch_peer_invalidated(pinwatch_pool* pool, uint32_t rkey) {
  return with(pool, [&](GrantPool& open) { return open.peer_invalidated(rkey); });
}

PINWATCH_EXPORT int pinwatch_forget_qp(pinwatch_pool* pool, ibv_qp* qp) {
  if (qp == nullptr) return -EINVAL;
  return with(pool, [&](GrantPool& open) { return open.forget(qp); });
}

PINWATCH_EXPORT int pinwatch_add_owner(pinwatch_pool* pool, uint64_t owner, int pid) {
  if (owner == 0 || owner == UINT64_MAX || pid < 0) return -EINVAL;
  return with(pool, [&](GrantPool& open) { return open.add_owner(owner, pid); });
}

PINWATCH_EXPORT int pinwatch_end_owner(pinwatch_pool* pool, uint64_t owner) {
  return with(pool, [&](GrantPool& open) { return open.end_owner(owner); });
}

PINWATCH_EXPORT int pinwatch_pool_read(pinwatch_pool* pool, pinwatch_pool_event* events,
                                       size_t capacity) {
  if (events == nullptr && capacity != 0) return -EINVAL;
  return with(pool, [&](GrantPool& open) {
    size_t count = 0;
    // The caller's memory may fault, so it is written with no lock held.
    for (pinwatch_pool_event event{};
         count < std::min<size_t>(capacity, INT_MAX) && open.next_event(event); ++count) {
      events[count] = event;
    }
    return static_cast<int>(count);
  });
}

PINWATCH_EXPORT int pinwatch_pool_fd(const pinwatch_pool* pool) {
  if (pool == nullptr) return -EINVAL;
  return pool->inherited() ? -ESTALE : pool->pool.descriptor();
}

PINWATCH_EXPORT int pinwatch_pool_stats(pinwatch_pool* pool, pinwatch_pool_counters* stats) {
  return with(pool,
              [&](GrantPool& open) { return copy_out(open.counters(), sizeof(*stats), stats); });
}

}  // extern "C"
