// Counts the lookups that were slow, and the transfers that the sanitizer has followed.
#include "trace/trace.h"

#include "base/containers/arena.h"
#include "trace/internal.h"

namespace pinwatch::trace {
namespace {

// They can come millions of times a second, so one event stands for all those of this time.
constexpr sys::Nanos kBetweenEvents = 100 * sys::kMillisecond;

class HeldBack {
 public:
  // Returns whether it is time for an event.
  bool add(uint64_t more) {
    count_.fetch_add(more, std::memory_order_relaxed);
    const sys::Nanos now = sys::now();
    if (now < next_event_.load(std::memory_order_relaxed)) return false;
    next_event_.store(now + kBetweenEvents, std::memory_order_relaxed);
    return true;
  }

  void write_as(Facts facts, Origin origin = {}) {
    facts.thread = origin.thread;
    facts.count = count_.exchange(0, std::memory_order_relaxed);
    if (facts.count != 0) write({facts, {.own = origin.stack}});
  }

 private:
  std::atomic<uint64_t> count_{0};
  std::atomic<sys::Nanos> next_event_{0};
};

struct State {
  std::array<HeldBack, kReasons.size()> slowdowns;
  std::array<HeldBack, kKinds.size()> transfers;
};
PINWATCH_FORK_WIPED(State, state);

void write_slowdowns(size_t reason, Origin origin) {
  state.slowdowns[reason].write_as({.type = Type::kSlowdown, .reason = static_cast<Reason>(reason)},
                                   origin);
}

void write_transfers(size_t holder) {
  state.transfers[holder].write_as(
      {.type = Type::kFollowed, .registration = {.range = {}, .kind = static_cast<Kind>(holder)}});
}

// A process that no tool has looked at never unwinds.
void show_to_top(Status& status, Status::Slowdown& shown) {
  shown.count.fetch_add(1, std::memory_order_relaxed);
  if (status.asked.load(std::memory_order_relaxed) != 0 &&
      !shown.was_captured.load(std::memory_order_relaxed) &&
      !shown.was_captured.exchange(true, std::memory_order_relaxed)) {
    shown.first.store(capture_into(status.ring).stack);
  }
}

}  // namespace

void slowdown(Reason reason) {
  const auto index = static_cast<size_t>(reason);
  if (Status* status = own_status()) show_to_top(*status, status->slowdowns[index]);
  if (active() && state.slowdowns[index].add(1)) write_slowdowns(index, capture());
}

void followed(Kind holder, uint64_t transfers) {
  const auto index = static_cast<size_t>(holder);
  if (state.transfers[index].add(transfers)) write_transfers(index);
}

void flush_counts() {
  if (!active()) return;
  for (size_t reason = 0; reason < kReasons.size(); ++reason) write_slowdowns(reason, {});
  for (size_t holder = 0; holder < kKinds.size(); ++holder) write_transfers(holder);
}

}  // namespace pinwatch::trace
