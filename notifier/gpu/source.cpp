// A GPU's driver as an event source. It reports nothing, and so is asked at each use of a watch.
#include "notifier/gpu/gpu.h"

#include <cstdlib>

#include "notifier/gpu/buffers.h"
#include "notifier/gpu/interception.h"
#include "notifier/source.h"
#include "runtime/worker.h"
#include "trace/trace.h"

namespace pinwatch::notifier::gpu {
namespace {

// A registration keeps freed memory from being allocated again, so the worker looks for such memory
// too, for as long as any buffer is watched. It spends a hundredth of its time on that at most.
constexpr sys::Nanos kCheckPeriod = 100 * sys::kMillisecond;
constexpr sys::Nanos kPauseFactor = 100;

struct State {
  std::atomic<bool> has_task{false};
  std::atomic<bool> polls{false};   // Task::run() pairs with arm()
  std::atomic<bool> checks{false};  // Task::run() pairs with stop_checking(), for both
  std::atomic<bool> exits{false};
};
PINWATCH_FORK_WIPED(State, state);

template <class Work>
auto locked(Work work) {
  const std::lock_guard guard(registry);
  return work();
}

struct Task final : worker::Task {
  sys::Nanos run() override {
    state.polls.store(false);
    if (!buffers.has_buffers()) return sys::kNever;
    state.polls.store(true);
    const sys::Nanos began = sys::now();
    if (began < due_at) return due_at == sys::kNever ? began + kCheckPeriod : due_at;
    state.checks.store(true);
    if (!state.exits.load()) check(Range::everything());
    state.checks.store(false);
    const sys::Nanos ended = sys::now();
    return ended + std::max(kCheckPeriod, kPauseFactor * (ended - began));
  }
};

// This exit handler is registered after the driver has started, and so runs before the driver's.
void stop_checking() {
  state.exits.store(true);
  sys::poll_until(kCheckPeriod, [] { return !state.checks.load(); });
}

void start_checking() {
  worker::start();
  static constinit Task task;
  if (state.has_task.exchange(true)) return;
  worker::add(task);
  std::atexit(stop_checking);
}

// Visits the buffers of the bytes until `visit` returns false. Returns whether it reached their
// end.
template <class Visit>
bool while_buffers(Range bytes, Visit visit) {
  for (Range rest = bytes; !rest.empty();) {
    const std::optional<GpuBuffer> buffer = driver::find(rest.start);
    if (!buffer || buffer->kind == PINWATCH_MEMORY_HOST || !visit(*buffer)) return false;
    rest = rest.after(buffer->range);
  }
  return true;
}

class GpuSource final : public Source {
  // The watch is in the registry, so no other thread's unsubscribe() drops its buffers. check()
  // removes a buffer that is in the way, and shows a free since the driver was asked.
  int subscribe(Watch& watch, const Subscription& /*subscription*/) override {
    watch.set_source(this);
    for (int attempt = 0; attempt < 4; ++attempt) {
      Range all;
      int error = 0;
      const bool has_no_hole = while_buffers(watch.range(), [&](const GpuBuffer& buffer) {
        const std::lock_guard guard(registry);
        if (buffer.range.start <= watch.range().start) {
          Buffers::restart(watch, buffer.range.contains(watch.range()) ? buffer.identity : 0);
        }
        all = all.hull(buffer.range);
        if (const int refusal = buffers.add(buffer)) error = refusal;
        return true;
      });
      if (!has_no_hole) return -EFAULT;
      if (error != 0 && error != -EAGAIN) return error;
      check(all);
      if (!state.polls.load()) worker::wake();
      if (error == 0 && !watch.was_notified()) return 0;
    }
    return -EAGAIN;
  }

  void unsubscribe(Watch& watch) override {
    locked([&] { buffers.remove_unwatched(watch.range()); });
  }

  // For a watch on a single buffer, this takes no lock.
  bool still_valid(Watch& watch, Range part) override {
    const SavedErrno saved;
    const uint64_t identity = Buffers::only_identity_of(watch);
    if (identity == 0 || driver::identity_at(part.start) != identity) check(part);
    return watch.valid();
  }
};
constinit GpuSource gpu_source;

}  // namespace

Memory find(Range bytes) {
  Memory memory;
  if (!has_driver()) return memory;
  const SavedErrno saved;
  memory.all_mapped = while_buffers(bytes, [&](const GpuBuffer& buffer) {
    if (!memory) memory = {.kind = buffer.kind, .device = buffer.device};
    if (buffer.kind != memory.kind || buffer.device != memory.device) return false;
    memory.buffers = memory.buffers.hull(buffer.range);
    memory.shared |= buffer.shared;
    return true;
  });
  return memory;
}

int arm(Watch& watch, Range range) {
  start_checking();
  const trace::Origin origin = trace::captured();
  locked([&] { registry.insert(watch, range, range, origin.stack, true); });
  return static_cast<Source&>(gpu_source).subscribe(watch, {MappingInfo{}, range});
}

void check(Range range) {
  if (!buffers.has_buffers()) return;
  const CallerState caller;
  for (Range rest = range; const auto buffer = locked([&] { return buffers.first_in(rest); });) {
    rest = rest.after(buffer->range);
    const std::optional<uint64_t> now = driver::identity_at(buffer->range.start);
    if (!now) {
      // The driver does not answer. This stage invalidates regions, and revokes no key.
      const Change unanswered{.range = buffer->range,
                              .cause = PINWATCH_FREED,
                              .source = PINWATCH_FROM_DRIVER,
                              .stage = Change::Stage::kBefore};
      locked([&] { buffers.notify(unanswered); });
    } else if (now != buffer->identity && locked([&] { return buffers.note_gone(*buffer); })) {
      note_bypass();
    }
  }
}

void order_copies(Range bytes) {
  while_buffers(bytes, [](const GpuBuffer& buffer) { return !driver::order_copies(buffer); });
}

Descriptor export_dmabuf(Range bytes) {
  const std::optional<GpuBuffer> first = driver::find(bytes.start);
  return first ? driver::export_dmabuf(*first, bytes.pages()) : Descriptor();
}

}  // namespace pinwatch::notifier::gpu
