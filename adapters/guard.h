#pragma once

#include <array>
#include <atomic>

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
  // registration, if one does.
  void start(const trace::Registration& registration, bool revocable,
             const pinwatch_region* leased = nullptr, bool is_pinned = true);
  void stop();

  // A work request names these bytes. Tells the trace if any of them were lost.
  void check_use(Range bytes) const;

 protected:
  // Called when a revocable registration has lost all its memory. The rules of changed() hold.
  virtual void all_gone() {}

 private:
  [[nodiscard]] bool waits_for_unmap() const override { return true; }
  bool changed(const notifier::Change& change, bool first) final;
  [[nodiscard]] trace::Registration describe() const final { return registration_; }

  trace::Registration registration_;
  bool revocable_ = false;
  notifier::Sharing memory_;
  Remainder unreported_;
  Remainder present_;
  std::atomic<bool> has_lost_{false};  // changed() pairs with check_use()
  notifier::Change last_loss_;
  trace::Origin lost_at_{};
  trace::Origin registered_at_{};
};

// Whether the notifier runs. After a failure, which it has explained, it is not tried again.
bool notifier_runs();

}  // namespace pinwatch::preload
