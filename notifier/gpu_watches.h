#pragma once

#include "base/arena.h"
#include "notifier/sources/gpu_source.h"
#include "notifier/watch.h"

namespace pinwatch::notifier {

// The part of the registry that has the watches on GPU memory, and the buffers that they were armed
// on. Those buffers do not overlap.
//
// A buffer is *suspect* from the moment at which it could go unseen, until the driver has confirmed
// its identity at a time when it no longer can. A watch on a suspect buffer has kChecksIdentity.
class GpuWatches {
 public:
  // A copy of a suspect buffer, for asking the driver without the lock.
  struct Suspect {
    Range range;
    uint64_t identity = 0;
    uint64_t suspicion = 0;  // differs each time that it becomes suspect again
  };
  enum class Finding : uint8_t {
    kSafe,  // it is there, and cannot go unseen
    kGone,
    kUnknown,  // the driver does not answer
  };
  enum class Lasts : uint8_t {
    kWhileWatched,
    kSuspectWhileWatched,
    kSuspectUntilGone,  // for a buffer whose free has been queued
  };

  // These six take no lock.
  static bool has(const Watch& watch) { return watch.on_gpu_; }
  static bool checks_identity(const Watch& watch) {
    return (watch.flags() & Watch::kChecksIdentity) != 0;
  }
  static bool was_notified(const Watch& watch) { return (watch.flags() & Watch::kInvalid) != 0; }
  static uint64_t only_identity_of(const Watch& watch) { return watch.gpu_identity_; }
  [[nodiscard]] bool has_suspects() const { return suspects_.load() != 0; }
  // It differs after each notification of a watch.
  [[nodiscard]] uint64_t notifications() const { return notifications_.load(); }

  void insert(Watch& watch);
  void erase(Watch& watch);
  // Forgets what an unpublished watch has been told. add() must follow for each of its buffers.
  static void restart(Watch& watch, uint64_t only_identity);

  // -EAGAIN: another buffer is recorded there, and is now suspect.
  int add(const GpuBuffer& found, Lasts lasts);

  // For a change that reaches Reach::kGpu or Reach::kSuspectGpu.
  bool apply(const Change& change);
  bool notify(const Change& change);
  // Invalidates the cached regions on buffers that outlive a context.
  void invalidate_shared();

  [[nodiscard]] std::optional<Suspect> first_suspect(Range range) const;
  // Returns whether a buffer has gone although nothing had made it suspect.
  bool settle(const Suspect& suspect, Finding finding);
  // Takes kChecksIdentity from those watches in the range that have no suspect buffer any more.
  void clear_watches(Range range);
  // The call that made these buffers suspect has ended, and is not to blame for a later loss.
  void forget_call(Range range, const char* call);

 private:
  struct Buffer : IntervalNode<Buffer> {
    uint64_t identity = 0;
    uint64_t suspicion = 0;  // 0 if it is not suspect
    Lasts lasts = Lasts::kWhileWatched;
    bool shared = false;
    bool was_contradicted = false;  // it is suspect only because another was found in its place
    Change loss;                    // what to report if it has gone
    std::optional<trace::Origin> origin;
  };

  void suspect(Buffer& buffer);
  void remove(Buffer& buffer);

  IntervalTree<Watch> watches_;
  IntervalTree<Buffer> buffers_;
  Arena arena_;
  Pool<Buffer> pool_{};
  uint64_t suspicions_ = 0;
  std::atomic<size_t> suspects_{0};         // suspect() pairs with has_suspects()
  std::atomic<uint64_t> notifications_{0};  // publishes nothing
};

}  // namespace pinwatch::notifier
