// mlx5's own verbs. A program builds its keys on DEVX's user memory by commands that we do not see,
// so there is nothing to cache or to revoke.
#include <infiniband/verbs.h>

#include "adapters/preload.h"
#include "adapters/reported.h"
#include "adapters/verbs/copies.h"
#include "adapters/verbs/registrations.h"
#include "adapters/verbs/work_queues.h"
#include "base/containers/arena.h"
#include "notifier/failed_registration.h"

namespace pinwatch::preload {

// These two are struct mlx5dv_devx_umem and the start of struct mlx5dv_devx_umem_in.
struct UserMemory {
  uint32_t id;
};
struct UserMemoryRequest {
  static constexpr uint64_t kIsDmaBuf = 1;

  void* address;
  size_t length;
  uint32_t access;
  uint64_t page_sizes = 0;
  uint64_t has = 0;
};

// The start of struct mlx5dv_obj.
struct DirectQueues {
  static constexpr uint64_t kHasPair = 1;
  static constexpr uint64_t kHasCompletions = 2;

  ibv_qp* pair;
  void* layout_of_pair;
  ibv_cq* completions;
};

namespace {

PINWATCH_FORK_WIPED(ReportedTable, all);

void add(const ibv_context* device, const UserMemory& memory, const UserMemoryRequest& request) {
  const bool is_dmabuf = (request.has & UserMemoryRequest::kIsDmaBuf) != 0;
  const std::lock_guard guard(all.lock);
  all.remove(address_of(&memory));  // one whose end has passed us by
  all.add(address_of(&memory),
          {.range = Range::clamped(address_of(request.address), request.length),
           .lkey = memory.id,
           .kind = is_dmabuf ? trace::Kind::kDmaBuf : trace::Kind::kDevx},
          (request.access & IBV_ACCESS_REMOTE_WRITE) != 0, device);
}

template <auto& Ours, class... Arguments>
UserMemory* register_by(const char* name, const void* caller, const UserMemoryRequest& request,
                        ibv_context* device, Arguments... arguments) {
  if (auto* theirs = unserved<Ours>(name, nullptr, caller)) return theirs(device, arguments...);
  auto* function = next_verb<Ours>(name);
  if (function == nullptr) return unsupported();
  const trace::Stopwatch stopwatch;
  UserMemory* memory =
      until_it_is_registered([&] { return function(device, arguments...); },
                             Range::clamped(address_of(request.address), request.length));
  const SavedErrno saved;
  if (memory != nullptr && trace::active() && notifier_runs()) add(device, *memory, request);
  if (const iovec buffer{request.address, request.length}; memory == nullptr) {
    notifier::report({trace::Kind::kDevx, -errno, (request.access & IBV_ACCESS_LOCAL_WRITE) != 0},
                     {&buffer, 1});
  }
  return memory;
}

}  // namespace

void end_user_memory_of(const ibv_context& device) {
  const std::lock_guard guard(all.lock);
  all.remove_all_of(&device);
}

extern "C" {

PINWATCH_EXPORT UserMemory* mlx5dv_devx_umem_reg(ibv_context* context, void* address, size_t length,
                                                 uint32_t access) {
  return register_by<mlx5dv_devx_umem_reg>("mlx5dv_devx_umem_reg", __builtin_return_address(0),
                                           {address, length, access}, context, address, length,
                                           access);
}

PINWATCH_EXPORT UserMemory* mlx5dv_devx_umem_reg_ex(ibv_context* context,
                                                    UserMemoryRequest* request) {
  return register_by<mlx5dv_devx_umem_reg_ex>(
      "mlx5dv_devx_umem_reg_ex", __builtin_return_address(0), *request, context, request);
}

// Under the lock, since the library may give the address of its struct to another thread at once.
PINWATCH_EXPORT int mlx5dv_devx_umem_dereg(UserMemory* memory) {
  if (auto* theirs = PINWATCH_UNSERVED(mlx5dv_devx_umem_dereg, nullptr)) return theirs(memory);
  auto* function = PINWATCH_NEXT_VERB(mlx5dv_devx_umem_dereg);
  if (function == nullptr) return EOPNOTSUPP;
  std::unique_lock guard(all.lock);
  if (all.empty()) guard.unlock();
  const int error = function(memory);
  const SavedErrno saved;
  if (error == 0 && guard.owns_lock()) all.remove(address_of(memory));
  return error;
}

// It gives the program the memory of a queue, to post or poll there without any call.
PINWATCH_EXPORT int mlx5dv_init_obj(DirectQueues* queues, uint64_t has) {
  if (auto* theirs = PINWATCH_UNSERVED(mlx5dv_init_obj, nullptr)) return theirs(queues, has);
  auto* function = PINWATCH_NEXT_VERB(mlx5dv_init_obj);
  const int error = function != nullptr ? function(queues, has) : EOPNOTSUPP;
  if (error != 0 || !trace::active()) return error;
  if ((has & DirectQueues::kHasCompletions) != 0) work_queues::stop_following(queues->completions);
  if ((has & DirectQueues::kHasPair) != 0 && sanitizes()) {
    trace::unfollowed(trace::Gap::kDirectQueuePair, queues->pair->qp_num);
  }
  return 0;
}

}  // extern "C"

}  // namespace pinwatch::preload
