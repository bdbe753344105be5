#pragma once

#include "notifier/gpu/driver.h"
#include "notifier/registry.h"

namespace pinwatch::notifier::gpu {

struct Buffer : GpuBuffer {
  Change loss;  // what to report if it has gone
};

// The buffers that the watches on GPU memory were armed on, under the registry's lock. They do not
// overlap.
//
// No hook is trusted to see every free. Each use of a watch asks the driver whether its buffers
// still have their identities.
class Buffers : RangeMap<Buffer> {
 public:
  // These three take no lock.
  static uint64_t only_identity_of(const Watch& watch) { return watch.gpu_identity_; }
  [[nodiscard]] bool has_buffers() const { return may_touch({1, UINTPTR_MAX}); }
  // The count differs after each notification of a watch.
  [[nodiscard]] uint64_t notifications() const { return notifications_.load(); }

  void remove_unwatched(Range range);
  // Forgets what an unpublished watch has been told. add() must follow for each of its buffers.
  static void restart(Watch& watch, uint64_t only_identity);

  // -EAGAIN: another buffer is recorded there.
  int add(const GpuBuffer& found);

  // Before an intercepted call, which may free any buffer if its range is everything.
  void expect(const Change& call);
  void notify(const Change& change);

  // A copy, for asking the driver without the lock.
  [[nodiscard]] std::optional<GpuBuffer> first_in(Range range) const;
  // Returns whether no intercepted call explains the loss.
  bool note_gone(const GpuBuffer& gone);
  // An intercepted call has ended, and is not to blame for a later loss.
  void forget_call(const Change& call);

 private:
  std::atomic<uint64_t> notifications_{0};
};

[[gnu::visibility("hidden")]] extern ForkWiped<Buffers> buffers;

}  // namespace pinwatch::notifier::gpu
