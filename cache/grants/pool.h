#pragma once

#include <sys/eventfd.h>

#include <mutex>

#include "base/lock.h"
#include "cache/grants/grant.h"
#include "cache/janitor.h"

namespace pinwatch::cache::grants {

// A grant is active, then dirty or spent, and is forgotten once it is fenced. There are two ways to
// fence. A chain invalidates windows through the caller's queue pair, and keeps them. Closing them
// needs no queue pair, so it is the way of every call that blocks, and of the janitor.
//
// The work is split by stage: issue.cpp, chains.cpp, fence.cpp and owners.cpp.
//
// Rules for its lock:
// 1. No hook takes it. They hand grants over through `unmapped_`.
// 2. It is held around the backends' callbacks, and comes before a cache's lock.
// 3. It is not held around an acquire, which may ask this pool to shed, or around `progress`.
class GrantPool final : public janitor::Chore {
 public:
  GrantPool(pinwatch_cache& cache, const PoolSetup& setup);
  ~GrantPool() { arena_.release(); }
  GrantPool(const GrantPool&) = delete;
  GrantPool& operator=(const GrantPool&) = delete;

  [[nodiscard]] int descriptor() const { return bell_.get(); }
  void drop_descriptor() { bell_ = Descriptor(); }

  // issue.cpp
  int grant(const pinwatch_grant_request& request, pinwatch_granted& granted);
  int state_of(uint64_t id);
  pinwatch_pool_counters counters();

  // chains.cpp
  int begin_fence(ibv_qp* pair, uint64_t id, pinwatch_chain& requests);
  int completed(const ibv_wc& completion);
  int refused(const ibv_send_wr& request);
  int forget(ibv_qp* pair);

  // fence.cpp
  int revoke(uint64_t id);
  int peer_invalidated(uint32_t rkey, std::optional<uint32_t> pair_number = {});
  int fence(uint64_t id);
  int close();
  sys::Nanos tend() override;
  void shed(size_t bytes) override;

  // owners.cpp
  int add_owner(uint64_t name, int pid);
  int end_owner(uint64_t name);
  bool next_event(pinwatch_pool_event& event);

 private:
  using Guard = std::unique_lock<Lock>;
  using Key = Grant::Key;

  // Holds the lock for a call of the C interface. At its end it wakes the janitor if that has
  // become due sooner.
  class Visit : public Guard {
   public:
    explicit Visit(GrantPool& pool);
    ~Visit();
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;

   private:
    GrantPool& pool_;
  };

  // issue.cpp
  [[nodiscard]] pinwatch_method method_for(const pinwatch_grant_request& request) const;
  int try_grant(const pinwatch_grant_request& request, pinwatch_granted& granted);
  int admit(const pinwatch_grant_request& request);
  Grant* enlist(const pinwatch_grant_request& request, pinwatch_lease& lease);
  void dissolve(Grant& grant);
  void count_holders(Pin& pin, int active, int revoked);
  int find_grant(uint64_t id, Grant*& grant) const;

  // chains.cpp
  Queue* queue_of(ibv_qp* pair) const;
  [[nodiscard]] bool has_failed(ibv_qp* pair) const;
  Chain* open_chain(Queue& queue);
  size_t add_invalidations(Chain& chain, size_t most);
  int bind(Grant& grant, pinwatch_chain& requests);
  int hand_out(Chain& chain, pinwatch_chain& requests);
  int post_on_type_1(Grant& grant) const;
  [[nodiscard]] Chain* chain_of(uint64_t wr_id) const;
  void end_chain(Chain& chain, Stage& invalid);
  void take_back(Chain& chain, const ibv_send_wr& first_refused);
  void fail(Queue& queue);

  // fence.cpp
  void mark_revoked(Grant& grant, pinwatch_end end);
  void hurry(Grant& grant);
  void make_wait(Grant& grant);
  void stop_waiting(Grant& grant);
  void collect_unmapped();
  template <class Accept>
  int fence_now(Accept accept);
  int fence_all_now();
  int fence_one_now(Grant& grant);
  int take_keys_away(Stage& batch);
  int confirm(Stage& batch);
  void note_failure();
  template <class Attempt>
  int patiently(Guard& guard, Attempt attempt);
  [[nodiscard]] bool is_over_a_threshold() const;
  [[nodiscard]] sys::Nanos oldest_revoke() const;
  [[nodiscard]] sys::Nanos idle_time() const;
  [[nodiscard]] bool wants_a_flush() const;
  sys::Nanos next_flush();
  sys::Nanos next_duty();

  // owners.cpp
  void collect_deaths();
  void end(Owner& owner);
  void report_if_done(Owner& owner);
  void tell(Notice& notice);

  pinwatch_cache& cache_;
  const Quarantine& quarantine_;
  const PoolSetup setup_;
  Descriptor bell_{sys::status(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Grant::Stack unmapped_{nullptr};

  Lock lock_;
  Arena arena_;
  pinwatch_pool_counters counts_{};
  Windows windows_{setup_, quarantine_, arena_, counts_};
  Pool<Grant> spare_grants_{};
  Pool<Pin> spare_pins_{};
  Pool<Queue> spare_queues_{};
  Pool<Chain> spare_chains_{};
  Pool<Owner> spare_owners_{};
  Pool<Notice> spare_notices_{};
  Index<Grant, ById> by_id_;
  Index<Grant, ByKey> by_key_;
  Index<Pin> pins_;      // by the address of the region
  Index<Queue> queues_;  // by the address of the queue pair
  Index<Chain> chains_;
  Index<Owner> owners_;
  List<Owner, &Owner::link> living_owners_;
  List<Grant, &Grant::revoked_link> dirty_;  // both in the order of their revokes
  List<Grant, &Grant::revoked_link> spent_;
  List<Notice, &Notice::link> unread_;
  uint64_t last_id_ = 0;
  uint64_t last_chain_ = 0;
  uint64_t deaths_seen_ = 0;
  size_t waiting_ = 0;  // in all queues
  size_t urgent_waiting_ = 0;
  sys::Nanos over_since_ = sys::kNever;
  sys::Nanos not_before_ = 0;  // after a fence has failed
  sys::Nanos scheduled_ = sys::kNever;
};

}  // namespace pinwatch::cache::grants
