#pragma once

#include "adapters/guard.h"
#include "adapters/sanitizer/keys.h"
#include "trace/trace.h"

namespace pinwatch::preload {

// Lives as long as a registration that pinwatch can neither cache nor revoke, and shows it to the
// trace and the sanitizer.
class Reported final : Guard {
 public:
  Reported(uintptr_t owner, const trace::Registration& registration, bool peers_can_write)
      : shown_(registration) {
    const trace::Stack stack = trace::registered(shown_, pins());
    if (pins()) {
      start(shown_, false);
    } else {
      trace::count_registration();
    }
    sanitizer::add_key(
        key_, {owner, shown_, shown_.range.start, peers_can_write, stack, pins() ? this : nullptr});
  }
  ~Reported() override {
    sanitizer::remove_key(key_, sanitizer::InFlight::kAllowed);
    stop();
    trace::deregistered(shown_, pins());
  }

 private:
  [[nodiscard]] bool pins() const { return shown_.kind != trace::Kind::kDmaBuf; }

  const trace::Registration shown_;
  sanitizer::Key key_;
};

}  // namespace pinwatch::preload
