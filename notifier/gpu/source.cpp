// A GPU's driver as an event source. It reports nothing, and so is asked at each use of a watch.
#include "notifier/gpu/gpu.h"

#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <span>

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
  std::atomic<bool> has_warned{false};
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

// Checks the recorded buffers in a range that are not among those which the driver has just named.
void check_others(Range range, const std::vector<GpuBuffer>& present) {
  for (Range rest = range; const auto known = locked([&] { return buffers.first_in(rest); });) {
    rest = rest.after(known->range);
    const auto same = std::ranges::lower_bound(
        present, known->range.start, {}, [](const GpuBuffer& one) { return one.range.start; });
    if (same == present.end() || same->identity != known->identity) check(known->range);
  }
}

// -EAGAIN: another buffer is recorded there, or one has gone since.
int record(Watch& watch, const Memory& memory) {
  for (const GpuBuffer& buffer : memory.each) {
    if (!buffer.range.overlaps(watch.range())) continue;
    const std::lock_guard guard(registry);
    if (buffer.range.start <= watch.range().start) {
      Buffers::restart(watch, buffer.range.contains(watch.range()) ? buffer.identity : 0);
    }
    if (const int error = buffers.add(buffer)) return error;
  }
  if (!state.polls.load()) worker::wake();
  return watch.was_notified() ? -EAGAIN : 0;
}

struct GpuSource final : Source {
  int subscribe(Watch& watch, const Subscription& /*subscription*/) override {
    watch.set_source(this);
    return 0;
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

// The window is a device's largest resource, whose number differs between models.
size_t window_bytes() {
  constexpr size_t kSmallestKnown = size_t{256} << 20;
  const CallerState caller;
  glob_t folders{};
  glob(driver::device_folders(), 0, nullptr, &folders);
  size_t least = folders.gl_pathc != 0 ? SIZE_MAX : 0;
  for (const char* folder : std::span(folders.gl_pathv, folders.gl_pathc)) {
    size_t largest = 0;
    for (int number = 0; number < 6; ++number) {
      std::array<char, 128> path{};
      std::snprintf(path.data(), path.size(), "%s/resource%d", folder, number);
      struct stat file {};
      if (stat(path.data(), &file) == 0) {
        largest = std::max(largest, static_cast<size_t>(file.st_size));
      }
    }
    least = std::min(least, largest);
  }
  globfree(&folders);
  return std::max(least, kSmallestKnown);
}

Memory find(Range bytes) {
  Memory memory;
  if (!has_driver()) return memory;
  const SavedErrno saved;
  Range rest = bytes;
  bool is_alike = true;
  try {
    while (const auto buffer = rest.empty() ? std::nullopt : driver::find(rest.start)) {
      if (buffer->kind == PINWATCH_MEMORY_HOST) break;
      if (!memory) memory = {.kind = buffer->kind, .device = buffer->device};
      memory.each.push_back(*buffer);
      rest = rest.after(buffer->range);
      is_alike &= buffer->kind == memory.kind && buffer->device == memory.device;
      if (!is_alike) continue;
      memory.buffers = memory.buffers.hull(buffer->range);
      memory.shared |= buffer->shared;
    }
  } catch (const std::bad_alloc&) {
    is_alike = false;  // so the bytes are not cached
  }
  memory.all_mapped = is_alike && rest.empty();
  if (buffers.has_buffers()) check_others(bytes.hull(memory.buffers), memory.each);
  return memory;
}

// The watch is in the registry first, so no other thread's unsubscribe() drops its buffers. A
// buffer that has gone since find() is recorded with its old identity, which the next check
// notices.
int arm(Watch& watch, Range range, const Memory& memory) {
  start_checking();
  const trace::Origin origin = trace::captured(trace::Caller::kMayWait);
  locked([&] { registry.insert(watch, range, range, origin.stack, true); });
  gpu_source.subscribe(watch, {MappingInfo{}, range});
  if (memory.each.empty() || range.end > memory.each.back().range.end) return -EFAULT;
  return record(watch, memory);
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

void order_copies(const Memory& memory) {
  using driver::Ordered;
  Ordered ordered = Ordered::kByBuffer;
  for (const GpuBuffer& buffer : memory.each) {
    ordered = driver::order_copies(buffer);
    if (ordered != Ordered::kByBuffer) break;
  }
  if (ordered != Ordered::kNo || state.has_warned.exchange(true)) return;
  trace::log(
      "a CUDA context has begun unseen and lacks CU_CTX_SYNC_MEMOPS, so a card may read old data "
      "from the memory of cuMemMap. Set that flag, or open the cache after the context is made.");
}

Descriptor export_dmabuf(const Memory& memory, Range bytes) {
  return memory.each.empty() ? Descriptor()
                             : driver::export_dmabuf(memory.each.front(), bytes.pages());
}

}  // namespace pinwatch::notifier::gpu
