// Counts the lookups that were slow, for each reason.
#include "trace/trace.h"

#include "base/containers/arena.h"
#include "trace/internal.h"

namespace pinwatch::trace {
namespace {

// Slow hits can come millions of times a second, so one event stands for all those of this time.
constexpr sys::Nanos kBetweenEvents = 100 * sys::kMillisecond;

struct HeldBack {
  std::atomic<uint64_t> count{0};         // relaxed
  std::atomic<sys::Nanos> next_event{0};  // relaxed
};
using AllHeldBack = std::array<HeldBack, kReasons.size()>;
PINWATCH_FORK_WIPED(AllHeldBack, held_back);

void write_count(size_t reason, Origin origin) {
  const uint64_t count = held_back[reason].count.exchange(0, std::memory_order_relaxed);
  if (count == 0) return;
  write({{.type = Type::kSlowdown,
          .reason = static_cast<Reason>(reason),
          .thread = origin.thread,
          .count = count},
         {.own = origin.stack}});
}

// A process that no tool has looked at never unwinds.
void show_to_top(Status& status, Status::Slowdown& shown) {
  shown.count.fetch_add(1, std::memory_order_relaxed);
  if (status.asked.load(std::memory_order_relaxed) != 0 &&
      !shown.was_captured.load(std::memory_order_relaxed) &&
      !shown.was_captured.exchange(true, std::memory_order_relaxed)) {
    shown.first.store(capture_into(status.ring));
  }
}

}  // namespace

void slowdown(Reason reason) {
  const auto index = static_cast<size_t>(reason);
  if (Status* status = own_status()) show_to_top(*status, status->slowdowns[index]);
  if (!active()) return;
  HeldBack& held = held_back[index];
  held.count.fetch_add(1, std::memory_order_relaxed);
  const sys::Nanos now = sys::now();
  if (now < held.next_event.load(std::memory_order_relaxed)) return;
  held.next_event.store(now + kBetweenEvents, std::memory_order_relaxed);
  write_count(index, capture());
}

void flush_slowdowns() {
  if (!active()) return;
  for (size_t reason = 0; reason < kReasons.size(); ++reason) write_count(reason, {});
}

}  // namespace pinwatch::trace
