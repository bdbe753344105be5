#pragma once

#include "cache/client.h"
#include "cache/engines/background.h"
#include "cache/miss/planner.h"
#include "cache/reclaim/reclaimer.h"
#include "runtime/worker.h"

namespace pinwatch::cache {

// Serves acquires. Its Planner decides what a miss registers, and its Reclaimer what is retired and
// when. Its functions are in the files that are named below.
class Cache final : public worker::Task, private Records {
 public:
  // A Cache must be built in zeroed memory.
  Cache(const Setup& setup, Devices& devices)
      : Records(setup), setup_(setup), domains_(setup, devices) {
    update_max_regions();
  }

  // The whole of the commonest hit, in which the thread's next slot is free. After a failure that
  // slot may still be reserved. try_any_slot() frees it, because a call here would cost a stack
  // frame. `take` checks the region as Region::ready_for() does.
  template <class Take>
  [[gnu::always_inline]] bool try_next_slot(uintptr_t start, uint32_t access, pinwatch_lease& lease,
                                            Take take) {
    const SlotDirectory::Entry& entry = slot_directory.own_entry();
    if (!hot::equals(entry.thread, this_thread())) [[unlikely]] {
      return false;
    }
    ThreadSlots& thread = *entry.slots;
    if (!thread.step_to_free()) [[unlikely]] {
      return false;
    }
    Region& region = index_.candidate_or_blank(start, access);
    Slot& slot = thread.latest();
    slot.reserve(&region);
    if (!hot::equals(region.flags_seen, slow_path.word())) [[unlikely]] {
      if (!hot::equals(region.flags_seen, slow_path.word_with_events())) return false;
    }
    if (!take(region)) [[unlikely]] {
      return false;
    }
    leases_.finish_hit(thread, slot, region, lease);
    return true;
  }

  // hit.cpp. Any other hit that needs no probe, no fence and no lock. If it fails, acquire()
  // decides.
  bool try_any_slot(uintptr_t start, size_t length, uint32_t access, DomainSet domains,
                    pinwatch_lease& lease);
  void release_counted(Region& region, bool is_part);

  // miss/miss.cpp
  int acquire(Request& request, pinwatch_lease& lease);

  // engines/multi.cpp
  int acquire(Request request, pinwatch_multi_lease& lease);
  int start(Request request, uint64_t cookie);
  // Makes the keys that a piece of a job lacks. Any thread may call it.
  int complete_piece(Request& request, pinwatch_lease& lease);
  bool read(pinwatch_completion& completion);
  bool cancel(uint64_t cookie) { return background_.cancel(cookie); }
  int completion_descriptor() { return background_.descriptor(); }
  // Releases the pieces of a request that has failed, and deregisters those that it has made.
  void undo(std::unique_ptr<Pieces> pieces);

  // domains/membership.cpp
  int add_domain(const Device& device);
  int remove_domain(size_t domain);

  // housekeeping.cpp
  int fence();
  int flush();
  int make_progress();
  int progress_descriptor() { return domains_.progress.descriptor(); }
  // After a success nothing refers to the cache any more, and its memory can be unmapped.
  int close();
  pinwatch_stats stats();
  // Tries the failed deregistrations again, and returns 0 if none is left.
  int retry_deregistrations();
  sys::Nanos run() override;
  void evict_idle(size_t bytes, bool on_gpu) override;
  void evict_reserves() override;
  bool accepts_this_thread() override;
  void request_eviction(size_t bytes, bool on_gpu) override;
  [[nodiscard]] size_t idle_bytes_in_budget() const override;
  void retire_for_budget() override;
  bool finish_unpinning_for_fork() override;
  void add_to(trace::Totals& totals) override;

  [[nodiscard]] DomainSet open_domains() const { return domains_.open(); }
  [[nodiscard]] bool has_manual_progress() const { return domains_.progress.is_manual(); }
  [[nodiscard]] const Planner& planner() const { return planner_; }
  Reclaimer& reclaimer() { return reclaimer_; }
  [[nodiscard]] const Setup& setup() const { return setup_; }
  // Null if the cache has no domain 0. The quarantine is that domain's, too.
  [[nodiscard]] const Device* first_device() const {
    return (open_domains() & kFirstDomain) != 0 ? &domains_.device(0) : nullptr;
  }
  [[nodiscard]] const Quarantine& quarantine() const { return domains_.keys(0).quarantine(); }
  // The preload closes its caches before their devices.
  [[nodiscard]] bool runs_during_exit() const override { return setup_.registers_as_asked; }

  // While pools of grants use it, the cache cannot be closed or lose domain 0.
  std::atomic<size_t> pools{0};

 private:
  // hit.cpp
  bool hit(const Request& request, pinwatch_lease& lease);
  bool hit_with_checks(Region* region, const Request& request, pinwatch_lease& lease);
  bool hit_with_lock(const Request& request, pinwatch_lease& lease);
  template <class Check>
  bool hit_in_slot(Region* region, pinwatch_lease& lease, Check is_usable);
  bool usable(Region& region, Range bytes);
  bool usable_under_lock(Region& region, Range bytes);
  void lease_counted(Region& region, const Request& request, pinwatch_lease& lease);
  void prefetch(const Request& request, const pinwatch_lease& lease);

  // miss/miss.cpp. reserve() takes a counted lease on a region that may lack keys, and complete()
  // makes those. The first takes the lock and the second lets go of it. After an error neither
  // leaves a lease.
  int reserve(CacheGuard& guard, const Request& request, Choices& choices, pinwatch_lease& lease);
  int complete(CacheGuard& guard, Request& request, Choices& choices, pinwatch_lease& lease);
  int reported(CacheGuard& guard, const Request& request, int error);
  struct Joinable {  // the kinds of region that the request's domains can add keys to
    bool pinned = false;
    bool paged = false;
  };
  Joinable joinable_for(const Request& request);
  bool join(const Request& request, Joinable joinable, pinwatch_lease& lease);
  Region* new_region(CacheGuard& guard, const Planner::GpuMemory& gpu);
  void add_to_index(Region& region);

  // miss/keys.cpp
  static bool is_adding_keys();
  using GpuMemory = Planner::GpuMemory;
  int add_keys(CacheGuard& guard, Region& region, Request& request, const GpuMemory& gpu);
  int make_keys(Region& region, Request& request, const GpuMemory& gpu, DomainSet set,
                bool is_first, pinwatch_key* keys);
  int register_in(size_t domain, pinwatch_region& region, const Request& request,
                  const GpuMemory& gpu, Descriptor& exported);

  // engines/multi.cpp
  size_t chunk_bytes_for(const Request& request);
  int prepare(Job& job, size_t chunk_bytes);
  int deliver(Job& job, pinwatch_multi_lease& lease) const;
  int acquire_for(const Job& job, pinwatch_multi_lease& lease);

  // domains/membership.cpp
  void update_max_regions();
  void drop_keys_of(size_t domain);

  // housekeeping.cpp
  [[nodiscard]] bool expires(const Region& region) const;
  void retire_expired(sys::Nanos now);
  bool retire_idle(size_t bytes, bool on_gpu);
  sys::Nanos unpark_keys();
  bool has_only_rings();
  void unpin_for_fork(CacheGuard& guard);
  int deregister_all_retired(CacheGuard& guard, Urgency urgency);

  const Setup& setup_;
  Domains domains_;
  Lock<LockRank::kHandle> changing_domains_;
  // Whether a region may lack a request's keys, so that a miss must look for one to join.
  std::atomic<bool> may_lack_keys_{count_of(domains_.open()) > 1};  // relaxed
  std::atomic<bool> has_paged_{false};  // relaxed; the cache has had an ODP region
  Planner planner_{setup_, domains_, index_};
  Reclaimer reclaimer_{setup_, *this, domains_, *this};
  Background background_{*this, setup_};

  // These are under the lock.
  Condition keys_made_;
  bool has_unwatched_remote_keys_ = false;
  sys::Nanos next_idle_check_ = sys::kNever;
  sys::Nanos unpinned_for_fork_at_ = 0;
};

}  // namespace pinwatch::cache
