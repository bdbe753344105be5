#pragma once

#include <atomic>
#include <cstdint>

#include "base/sys.h"

namespace pinwatch::notifier {

// One word that every hit reads. While its low half is zero the gate is open, and a watch's own
// state is the whole truth. The high half is an epoch, so that one comparison with the word as it
// was also tells whether anyone has moved that on.
class Gate {
 public:
  enum Flag : uint32_t {
    kDraining = 1,     // the reader holds kernel events that it has not applied yet
    kAlwaysProbe = 2,  // releases can get past the hooks
    kNoMembarrier = 4,
    kHooksBypassed = 8,  // some code calls glibc directly; see bypass.h
  };

  // The loads pair with the read-modify-writes below: whoever finds a flag lowered, or the backlog
  // empty, also sees the changes that were applied meanwhile.
  [[nodiscard]] uint64_t word() const { return word_.load(std::memory_order_acquire); }
  [[nodiscard]] bool has(Flag flag) const { return (word_.load() & flag) != 0; }
  [[nodiscard]] bool hits_must_probe() const {
    return (word_.load() & (kAlwaysProbe | kHooksBypassed)) != 0;
  }
  [[nodiscard]] bool has_backlog() const {
    return static_cast<uint32_t>(word_.load()) >= kBacklogUnit;
  }

  static bool is_open(uint64_t word) { return static_cast<uint32_t>(word) == 0; }
  static constexpr uint64_t kNeverSeen = UINT64_MAX;

  void next_epoch() { word_.fetch_add(uint64_t{1} << 32); }
  void raise(Flag flag) { word_.fetch_or(flag); }
  void lower(Flag flag) { word_.fetch_and(~uint64_t{flag}); }
  void add_to_backlog() { word_.fetch_add(kBacklogUnit); }
  void take_from_backlog(uint32_t changes) { word_.fetch_sub(changes * kBacklogUnit); }

  void begin_draining() {
    round_.fetch_add(1);
    raise(kDraining);
  }
  void end_draining() {
    lower(kDraining);
    round_.fetch_add(1);
  }

  // Waits for the round in progress only, so a stream of events cannot starve it. The reader itself
  // waits for nothing.
  void wait_for_reader() const {
    const uint32_t round = round_.load();
    if (round % 2 != 0) sys::poll_until(sys::kNever, [&] { return round_.load() != round; });
  }

 private:
  static constexpr uint64_t kBacklogUnit = 16;

  std::atomic<uint64_t> word_{0};
  std::atomic<uint32_t> round_{0};  // odd while draining
};

}  // namespace pinwatch::notifier
