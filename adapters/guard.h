#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "notifier/watch.h"

namespace pinwatch::preload {

// The bytes of a range that are still mapped. Beyond seven holes, further ones are ignored.
class Remainder {
 public:
  explicit Remainder(Range whole = {}) : pieces_{whole} {}

  // Returns whether any of `gone` was still there.
  bool remove(Range gone);
  [[nodiscard]] bool empty() const;
  [[nodiscard]] bool contains(Range bytes) const;

 private:
  std::array<Range, 8> pieces_;
};

// Watches a registration that the program made itself, and reports each loss of its memory.
class Guard : public notifier::Watch {
 public:
  Guard() = default;
  virtual ~Guard() { stop(); }

  // Does nothing where the notifier cannot start. `leased` is the cached region that serves the
  // registration, if one does. False if the memory cannot be watched just now, as while an
  // earlier unmap of its address has not returned.
  bool start(const trace::Registration& registration, bool revocable,
             const pinwatch_region* leased = nullptr, bool is_pinned = true);
  // After start() has returned false, and with the same result.
  bool try_again();
  void stop();

  // A work request names these bytes. If any were lost, returns the event, with only the stack of
  // that loss.
  [[nodiscard]] std::optional<trace::Event> stale_use(Range bytes) const;

  // Whether it has watched host memory of this process alone.
  [[nodiscard]] bool is_of_private_pages() const { return !memory_.in_a_file && !memory_.shared; }
  // After all_gone().
  [[nodiscard]] const char* call_that_took_pages() const {
    const char* const call = last_call_.load(std::memory_order_relaxed);
    return call != nullptr ? call : "a raw system call";
  }

  // For the sanitizer, which must leave the key working in order to see what a peer writes.
  void never_revoke() { revocable_.store(false); }

 protected:
  // Called when a revocable registration has lost all its memory. The rules of changed() hold.
  virtual void all_gone() {}
  // Whether the trace is to hear of the registration's losses. The rules of changed() hold.
  [[nodiscard]] virtual bool is_traced() const { return true; }

 private:
  [[nodiscard]] bool waits_for_unmap() const override { return true; }
  [[nodiscard]] bool needs_only_unmaps(const notifier::MappingInfo& memory) const override;
  bool changed(const notifier::Change& change, bool first) final;
  [[nodiscard]] trace::Registration describe() const final { return registration_; }

  trace::Registration registration_;
  std::atomic<bool> revocable_{false};
  bool is_pinned_ = true;
  notifier::Sharing memory_;
  Remainder unreported_;
  Remainder present_;
  std::atomic<bool> has_lost_{false};  // changed() pairs with stale_use()
  notifier::Change last_loss_;
  std::atomic<const char*> last_call_{nullptr};
};

// Whether the notifier runs. After a failure, which it has explained, it is not tried again.
bool notifier_runs();

}  // namespace pinwatch::preload
