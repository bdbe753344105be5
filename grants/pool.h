#pragma once

#include <mutex>

#include "base/lock.h"
#include "cache/client.h"
#include "grants/revoked.h"
#include "notifier/notifier.h"

namespace pinwatch::grants {

// A grant is active, then dirty or spent, and is forgotten once it is fenced. There are two ways to
// fence. A chain invalidates windows through the caller's queue pair, and keeps them. Closing them
// needs no queue pair, so blocking calls and the worker do that.
//
// The work is split by stage: issue.cpp, chains.cpp and fence.cpp.
//
// Rules for its lock:
// 1. No hook takes it. Hooks pass grants on through `unmapped_`.
// 2. It is held around the backends' callbacks, and comes before a cache's lock.
// 3. It is not held around an acquire, which may ask this pool to evict, or around `progress`.
class GrantPool final : public worker::Task, Immovable {
 public:
  GrantPool(pinwatch_cache& handle, const PoolSetup& setup);
  ~GrantPool() { arena_.unmap_all(); }

  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  void drop_descriptor() { descriptor_ = QueueDescriptor(); }

  // issue.cpp
  int grant(const pinwatch_grant_request& request, pinwatch_granted& granted);
  int state_of(uint64_t id);
  int add_owner(uint64_t name, int pid);
  bool next_event(pinwatch_pool_event& event);
  pinwatch_pool_counters counters();

  // chains.cpp
  int begin_fence(ibv_qp* pair, uint64_t id, pinwatch_chain& requests);
  int completed(const ibv_wc& completion);
  int refused(const ibv_send_wr& request);
  int forget(ibv_qp* pair);

  // fence.cpp
  int revoke(uint64_t id);
  int peer_invalidated(uint32_t rkey, std::optional<uint32_t> pair_number = {});
  int end_owner(uint64_t name);
  int fence(uint64_t id);
  int close();
  sys::Nanos run() override;
  void evict_idle(size_t bytes, bool on_gpu) override;

 private:
  using Key = Grant::Key;

  // Holds the lock for a call of the C interface. At its end it wakes the worker if work is now due
  // sooner.
  class CallLock : std::lock_guard<Lock<LockRank::kHandle>> {
   public:
    explicit CallLock(GrantPool& pool);
    ~CallLock();

   private:
    GrantPool& pool_;
  };

  // issue.cpp
  [[nodiscard]] pinwatch_method method_for(const pinwatch_grant_request& request) const;
  int try_grant(const pinwatch_grant_request& request, pinwatch_granted& granted);
  int admit(const pinwatch_grant_request& request);
  Grant* create_grant(const pinwatch_grant_request& request, pinwatch_lease& lease);
  void destroy_grant(Grant& grant);
  void queue_event(Notice& notice);
  void drop_if_unused(Queue& queue);
  void count_holders(Pin& pin, int active, int revoked);
  int find_grant(uint64_t id, Grant*& grant) const;

  // chains.cpp
  Queue* queue_of(ibv_qp* pair) const;
  [[nodiscard]] bool has_failed(ibv_qp* pair) const;
  Chain* open_chain(Queue& queue);
  size_t add_invalidations(Chain& chain, size_t most);
  int bind(Grant& grant, pinwatch_chain& requests);
  int link_requests(Chain& chain, pinwatch_chain& requests);
  int post_on_type_1(Grant& grant) const;
  [[nodiscard]] Chain* chain_of(uint64_t wr_id) const;
  int end_chain(Chain& chain);
  void take_back(Chain& chain, const ibv_send_wr& first_refused);
  void fail(Queue& queue);

  // fence.cpp
  void mark_revoked(Grant& grant, pinwatch_end end);
  void revoke_urgently(Grant& grant, pinwatch_end end);
  void end(Owner& owner);
  void collect_unmapped();
  int fence_now(FunctionRef<bool(const Grant&)> accept);
  int fence_all_now();
  int fence_one_now(Grant& grant);
  int invalidate_keys(GrantList& batch);
  int confirm(GrantList& batch);
  int retry_until_timeout(FunctionRef<int()> attempt);
  sys::Nanos next_run();

  pinwatch_cache& handle_;
  cache::Cache& cache_ = handle_.get();
  const PoolSetup setup_;
  Grant::Stack unmapped_;

  Lock<LockRank::kHandle> lock_;
  Arena arena_;
  pinwatch_pool_counters counts_{};
  Windows windows_{setup_, cache_.quarantine(), arena_, counts_};
  RevokedGrants revoked_{setup_, counts_};
  Owners owners_;
  List<Notice, &Notice::link> unread_;
  QueueDescriptor descriptor_{QueueDescriptor::create()};
  Pool<Grant> spare_grants_{};
  Index<Grant, ById> by_id_;
  Index<Grant, ByKey> by_key_;
  Table<Pin> pins_;      // by the address of the region
  Table<Queue> queues_;  // by the address of the queue pair
  Table<Chain> chains_;
  uint64_t last_id_ = 0;
  uint64_t last_chain_ = 0;
  sys::Nanos scheduled_ = sys::kNever;  // when the worker runs next
};

}  // namespace pinwatch::grants
