#pragma once

#include <atomic>

#include "base/containers/interval_tree.h"
#include "base/containers/list.h"
#include "base/hot_atomics.h"
#include "base/scoped.h"
#include "notifier/change.h"

namespace pinwatch::notifier {

class Source;
namespace gpu {
class Buffers;
}
struct MappingInfo;

// Who else can reach the pages of some memory.
struct Sharing {
  bool in_a_file = false;   // they outlive a discard
  bool shared = false;      // they outlive an unmap, if another mapping or process has them
  bool all_shared = false;  // so fork copies none of them
};

// A range whose owner is notified when its pages change. It goes through notifier::arm(), publish()
// and notifier::disarm(), and can then be used again.
class Watch : public IntervalNode<Watch>, Immovable {
 public:
  // The flags of its state. The low half is a label of the owner's, so that one comparison checks
  // both.
  static constexpr uint64_t kUnpublished = uint64_t{1} << 32;
  static constexpr uint64_t kInvalid = kUnpublished << 1;
  // No source watches it, so its owner checks each use.
  static constexpr uint64_t kUnwatched = kUnpublished << 2;
  // The watch is on GPU memory, so each use must ask the driver.
  static constexpr uint64_t kChecksIdentity = kUnpublished << 3;

  [[nodiscard]] Range range() const { return IntervalNode<Watch>::key; }

  // The loads pair with publish() and with every other change of the state.
  [[nodiscard]] bool usable_with(uint32_t label) const { return hot::equals(state_, label); }
  [[nodiscard]] bool valid() const { return valid_without(0); }
  [[nodiscard]] bool valid_without(uint32_t labels) const {
    return (state_.load() & (kUnpublished | kInvalid | labels)) == 0;
  }

  [[nodiscard]] Sharing sharing() const { return sharing_; }

  // In place of arm(), for an owner that needs the state and no notification. arm() itself calls
  // it to forget a change by the address's previous owner.
  void leave_unarmed() { state_.store(kUnpublished); }

  // False if the pages changed since arm(). The watch then stays silent. The label may also have
  // kUnwatched.
  bool publish(uint64_t label = 0) {
    uint64_t state = state_.load();
    while ((state & kInvalid) == 0) {
      if (state_.compare_exchange_weak(state, (state & ~kUnpublished) | label)) return true;
    }
    return false;
  }

  // For memory that others can discard: whether the owner can do without news of that, and wants
  // to know only when the mapping ends.
  [[nodiscard]] virtual bool needs_only_unmaps(const MappingInfo& /*memory*/) const {
    return false;
  }

  // True for the one call that ends the validity of a published watch.
  bool invalidate() { return (state_.fetch_or(kInvalid) & (kUnpublished | kInvalid)) == 0; }

  // The rest of this section is for the notifier. Only the thread that arms the watch changes
  // these.
  [[nodiscard]] bool is_inserted() const { return inserted_; }
  [[nodiscard]] bool was_notified() const { return (state_.load() & kInvalid) != 0; }
  void note_holes() { had_holes_.store(true); }
  void note_connected() { connected_ = true; }
  void note_that_it_needs_no_source() { needs_source_ = false; }
  // Null if only the hooks watch it, or if it has the mark of an outer watch.
  [[nodiscard]] Source* source() const { return source_.load(std::memory_order_acquire); }
  [[nodiscard]] MarkId mark_id() const { return mark_id_.load(std::memory_order_acquire); }
  void set_source(Source* source, MarkId id = kNoMark) {
    source_.store(source, std::memory_order_release);
    mark_id_.store(id, std::memory_order_release);
  }

 protected:
  ~Watch() = default;

  void set_owner(void* owner) { owner_ = owner; }
  [[nodiscard]] void* owner() const { return owner_; }

  // A change overlaps the published watch. `first` if that made it invalid. Returns whether the
  // trace should show it. It runs under the registry's lock, maybe inside a hook or a signal
  // handler: it must not allocate, block or unmap memory.
  virtual bool changed(const Change& change, bool first) = 0;

  // Under the same rules.
  [[nodiscard]] virtual trace::Registration describe() const = 0;

  // Under the same rules.
  [[nodiscard]] virtual bool follows_protection() const { return false; }
  // True if it caches nothing, and is there to revoke or report a key once its pages are gone.
  [[nodiscard]] virtual bool waits_for_unmap() const { return false; }

 private:
  friend class gpu::Buffers;
  friend class Registry;

  [[nodiscard]] uint64_t flags() const { return state_.load() & ~uint64_t{UINT32_MAX}; }
  [[nodiscard]] Range pages() const { return range().pages(); }

  FileId file_ = kAnyFile;
  std::atomic<MarkId> mark_id_{kNoMark};
  std::atomic<Source*> source_{nullptr};
  std::atomic<bool> had_holes_{false};  // when it was armed
  bool connected_ = false;              // arm() has succeeded; read only while the watch is valid
  // These change only under the registry's lock.
  bool inserted_ = false;
  bool on_gpu_ = false;
  bool needs_source_ = true;
  bool outlived_a_buffer_ = false;  // so what is lost at its addresses from now on may be another's
  bool file_backed_ = false;        // it can change with no event from userfaultfd
  bool widened_ = false;            // it has pages that its owner did not ask for
  Sharing sharing_;
  trace::Stack registered_at_ = trace::Stack::kNone;  // known only while a tool listens
  union {
    uint64_t file_offset_ = 0;
    uint64_t gpu_identity_;  // of its one buffer, or 0 if it has several
  };
  ListLink<Watch> file_link_;
  void* owner_ = nullptr;

  // Last, and at the start of a cache line if the watch is, to lie beside what its owner's hit
  // reads.
  hot::Word state_{kUnpublished};  // every change pairs with valid() and usable_with()
};

}  // namespace pinwatch::notifier
