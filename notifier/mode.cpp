#include "notifier/mode.h"

#include "runtime/slow_path.h"

namespace pinwatch::notifier {

PINWATCH_FORK_WIPED(std::atomic<uint32_t>, facts);

// Hooks that are not trusted have a slow-path flag of their own, so that trusting them cannot lower
// one that must stay raised. The module needs neither flag. Nor does its loss, after which nothing
// is cached that would probe.
void observe(uint32_t learned) {
  const uint32_t all = facts.fetch_or(learned) | learned;
  if ((all & kStarted) != 0 && decide_mode(all | kCallsReachHooks).always_probes) {
    slow_path.raise(SlowPathFlags::kAlwaysProbe);
  }
}

}  // namespace pinwatch::notifier
