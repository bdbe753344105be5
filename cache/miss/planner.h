#pragma once

#include "cache/domains/domains.h"
#include "cache/index.h"
#include "notifier/gpu/gpu.h"
#include "notifier/notifier.h"

namespace pinwatch::cache {

// What a miss may still try. Each failure rules something out. It must not be destroyed under the
// cache's lock.
struct Choices {
  notifier::gpu::Memory gpu{};  // empty for host memory
  Shape widest = Shape::kAligned;
  bool may_join = true;  // a region that lacks only keys
  bool may_pin = true;
  bool may_page = true;
  const char* why_not_cached =
      word_for(trace::Reason::kChanging);  // unless the memory is the cause
};

// Chooses a new region's bytes and rights, its kind, and its lifetime. The Ledger shortens the last
// if the region alone exceeds a limit. Only choose_extent() needs the cache's lock, and the others
// must be called without it.
class Planner {
 public:
  using GpuMemory = notifier::gpu::Memory;

  Planner(const Setup& setup, const Domains& domains, const RegionIndex& index)
      : setup_(setup), domains_(domains), index_(index) {}

  [[nodiscard]] Choices choices_for(const Request& request) const;

  [[nodiscard]] Plan choose_extent(const Request& request, const Choices& choices) const;
  // Arms the region's watch, and fills in the rest of the plan from what that shows. After an error
  // the watch is not armed. -EAGAIN: a narrower shape may do. -EFAULT: the bytes are not mapped.
  // -EOPNOTSUPP: the choices leave no kind.
  int watch_and_choose_kind(Region& region, const Request& request, const Choices& choices,
                            Plan& plan);

  // After a backend has refused the region. Returns whether anything else is worth trying.
  bool rule_out(const Region& region, const Request& request, Choices& choices) const;

  // Whether the request's region will be pinned, and uncached because it could go stale unseen.
  [[nodiscard]] bool stays_only_while_leased(const notifier::MappingInfo& memory,
                                             const Request& request) const;
  [[nodiscard]] bool may_keep_gpu_memory() const;

  // Whether the mappings allow these rights. With ODP, registering read-only memory for writing
  // would succeed, and the transfer would fail.
  static bool allows_access(const notifier::MappingInfo& memory, uint32_t access);

 private:
  [[nodiscard]] bool is_for_the_preloads_window(const Plan& plan) const;
  [[nodiscard]] bool asks_for_too_much(const Plan& plan, const notifier::MappingInfo& memory) const;
  [[nodiscard]] GpuMemory find_gpu_memory(const Request& request) const;
  [[nodiscard]] size_t largest_region(const Request& request, const GpuMemory& gpu) const;
  [[nodiscard]] Range align(const Request& request, const GpuMemory& gpu) const;
  [[nodiscard]] Plan merge(const Request& request, const GpuMemory& gpu, Range pages) const;
  int choose_on_host(Region& region, const Request& request, const Choices& choices,
                     Plan& plan) const;
  int choose_on_gpu(Region& region, const Request& request, const Choices& choices,
                    Plan& plan) const;
  [[nodiscard]] bool can_page(const notifier::MappingInfo& memory, const Request& request,
                              uint32_t access) const;
  [[nodiscard]] bool may_lose_pages_unseen(const notifier::MappingInfo& memory,
                                           uint32_t access) const;
  [[nodiscard]] trace::Reason why_not_cached(const notifier::Armed& armed, uint32_t access) const;

  // covering.cpp
  int choose_cover(Region& region, const Request& request, Plan& plan);
  Range widen_cover(const notifier::MappingInfo& memory, const Request& request);

  const Setup& setup_;
  const Domains& domains_;
  const RegionIndex& index_;
  Lock<LockRank::kLeaf> covers_lock_;
  Range heap_cover_;
  Range mappings_cover_;
};

}  // namespace pinwatch::cache
