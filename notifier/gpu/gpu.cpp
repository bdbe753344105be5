#include "notifier/gpu/gpu.h"

#include <cstdlib>

#include "notifier/gpu/interception.h"
#include "notifier/notifier.h"
#include "notifier/process.h"
#include "runtime/worker.h"
#include "trace/trace.h"

namespace pinwatch::notifier::gpu {
namespace {

// A registration keeps freed memory from being allocated again, so the worker looks for such memory
// too, for as long as any buffer is watched. It spends a hundredth of its time on that at most.
constexpr sys::Nanos kCheckPeriod = 100 * sys::kMillisecond;
constexpr sys::Nanos kPauseFactor = 100;

struct State {
  std::atomic<bool> has_task{false};  // publishes nothing
  sys::Nanos next_check = 0;          // the worker's own; 0 while it waits for a wake-up
  std::atomic<bool> polls{false};     // Task::run() pairs with arm()
  std::atomic<bool> checks{false};    // Task::run() pairs with stop_checking(), for both
  std::atomic<bool> exits{false};
};
PINWATCH_FORK_WIPED(State, state);

GpuWatches& watches() { return process.registry.gpu(); }

template <class Work>
auto locked(Work work) {
  const std::lock_guard guard(process.registry);
  return work();
}

struct Task final : worker::Task {
  sys::Nanos run() override {
    state.polls.store(false);
    if (!watches().has_buffers()) return state.next_check = 0, sys::kNever;
    state.polls.store(true);
    const sys::Nanos began = sys::now();
    if (state.next_check == 0) state.next_check = began + kCheckPeriod;
    if (began < state.next_check) return state.next_check;
    state.checks.store(true);
    if (!state.exits.load()) check(Range::everything());
    state.checks.store(false);
    const sys::Nanos ended = sys::now();
    return state.next_check = ended + std::max(kCheckPeriod, kPauseFactor * (ended - began));
  }
};

// It is registered after the driver has started, and so runs before the driver's exit handlers.
void stop_checking() {
  state.exits.store(true);
  sys::poll_until(kCheckPeriod, [] { return !state.checks.load(); });
}

void start_checking() {
  static constinit Task task;
  if (state.has_task.exchange(true)) return;
  if (!worker::add(task)) return state.has_task.store(false);
  std::atexit(stop_checking);
}

// Visits the buffers of the bytes until `visit` returns false. Returns whether it reached their
// end.
template <class Visit>
bool while_buffers(GpuSource& source, Range bytes, Visit visit) {
  for (Range rest = bytes; !rest.empty();) {
    const std::optional<GpuBuffer> buffer = source.find(rest.start);
    if (!buffer || buffer->kind == PINWATCH_MEMORY_HOST || !visit(*buffer)) return false;
    rest = rest.after(buffer->range);
  }
  return true;
}

// The watch comes first, or another thread's disarm() could drop its buffers as unwatched.
int add_buffers(GpuSource& source, Watch& watch, Range& buffers) {
  int error = 0;
  const bool complete = while_buffers(source, watch.range(), [&](const GpuBuffer& buffer) {
    const std::lock_guard guard(process.registry);
    if (buffer.range.start <= watch.range().start) {
      GpuWatches::restart(watch, buffer.range.contains(watch.range()) ? buffer.identity : 0);
    }
    buffers = buffers.hull(buffer.range);
    if (const int refusal = watches().add(buffer)) error = refusal;
    return true;
  });
  return complete ? error : -EFAULT;
}

}  // namespace

Memory find(Range bytes) {
  Memory memory;
  GpuSource* const source = open_source();
  if (source == nullptr) return memory;
  const SavedErrno saved;
  memory.all_mapped = while_buffers(*source, bytes, [&](const GpuBuffer& buffer) {
    if (!memory) memory = {.kind = buffer.kind, .device = buffer.device};
    if (buffer.kind != memory.kind || buffer.device != memory.device) return false;
    memory.buffers = memory.buffers.hull(buffer.range);
    memory.shared |= buffer.shared;
    return true;
  });
  return memory;
}

// check() removes a buffer that is in the way, and shows a free since the driver was asked.
int arm(Watch& watch, Range range) {
  start_checking();
  trace::Origin origin{};
  if (trace::active()) trace::capture(origin);
  process.registry.insert_on_gpu(watch, range, origin.stack);
  for (int attempt = 0; attempt < 4; ++attempt) {
    Range buffers;
    const int error = add_buffers(*open_source(), watch, buffers);
    if (error != 0 && error != -EAGAIN) return error;
    check(buffers);
    if (!state.polls.load()) worker::wake();
    if (error == 0 && !GpuWatches::was_notified(watch)) return 0;
  }
  return -EAGAIN;
}

// For a watch on a single buffer, this takes no lock.
bool may_use(Watch& watch, Range part) {
  const SavedErrno saved;
  const uint64_t identity = GpuWatches::only_identity_of(watch);
  if (identity == 0 || open_source()->identity_at(part.start) != identity) check(part);
  return watch.valid();
}

void check(Range range) {
  if (!watches().has_buffers()) return;
  const CallerState caller;
  for (Range rest = range; const auto buffer = locked([&] { return watches().first_in(rest); });) {
    rest = rest.after(buffer->range);
    const std::optional<uint64_t> now = open_source()->identity_at(buffer->range.start);
    if (!now) {
      // The driver does not answer. This stage invalidates regions, and revokes no key.
      const Change unanswered{.range = buffer->range,
                              .cause = PINWATCH_FREED,
                              .source = PINWATCH_FROM_DRIVER,
                              .stage = Change::Stage::kBefore};
      locked([&] { watches().notify(unanswered); });
    } else if (now != buffer->identity && locked([&] { return watches().note_gone(*buffer); })) {
      note_bypass();
    }
  }
}

void order_copies(Range bytes) {
  GpuSource& source = *open_source();
  while_buffers(source, bytes,
                [&](const GpuBuffer& buffer) { return !source.order_copies(buffer); });
}

Descriptor export_dmabuf(Range bytes) {
  const std::optional<GpuBuffer> first = open_source()->find(bytes.start);
  return first ? open_source()->export_dmabuf(*first, bytes.pages()) : Descriptor();
}

}  // namespace pinwatch::notifier::gpu
