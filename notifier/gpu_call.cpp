// What an intercepted call of a GPU's driver does to the watches.
//
// Before the call, its buffers become suspect, and cached regions on them invalid. Afterwards the
// driver is asked which have gone. So a call that fails, or frees less than it might, revokes no
// key.
#include <mutex>

#include "notifier/gpu.h"
#include "notifier/gpu_interception.h"
#include "notifier/process.h"
#include "runtime/worker.h"
#include "trace/trace.h"

namespace pinwatch::notifier::gpu {
namespace {

using enum GpuFunction::Effect;
using Call = FunctionRef<int()>;

// The caller may hold a lock that a backend's callback wants. After one such timeout, calls wait
// only briefly for a while.
constexpr sys::Nanos kDeregistrationTimeout = 200 * sys::kMillisecond;
constexpr sys::Nanos kBriefWaitsFor = 10 * sys::kSecond;

struct Export {
  uint64_t inode;
  uintptr_t address;
  uint64_t identity;
};

struct State {
  std::atomic<sys::Nanos> brief_waits_until{0};  // relaxed
  Lock<LockRank::kLeaf> lock;                    // for the next two
  std::array<Export, 1024> exports{};
  size_t next_export = 0;
  Lock<LockRank::kHandle> references_lock;
  std::array<uint64_t, 64> references{};  // by device: no more than its primary context has
};
PINWATCH_FORK_WIPED(State, state);

constinit BeforeRelease* before_release = nullptr;  // it is set before the program starts

// A registration holds freed memory, which the program may want to allocate next.
void wait_for_deregistrations() {
  using worker::IfHeldUp;
  if (sys::now() < state.brief_waits_until.load(std::memory_order_relaxed)) {
    worker::wait_for_a_round(kBriefWait, IfHeldUp::kReturn);
  } else if (!worker::wait_for_a_round(kDeregistrationTimeout, IfHeldUp::kWait)) {
    state.brief_waits_until.store(sys::now() + kBriefWaitsFor, std::memory_order_relaxed);
  }
}

// The program may still acquire such a buffer for a transfer that comes earlier in the stream.
void note_queued_free(GpuSource& source, const GpuBuffer& buffer) {
  if (source.identity_at(buffer.range.start) != buffer.identity) return;
  const auto add = [&] {
    const std::lock_guard guard(process.registry);
    return process.registry.gpu().add(buffer, GpuWatches::Lasts::kSuspectUntilGone);
  };
  if (add() == 0) return;
  check(buffer.range);
  if (add() != 0) note_bypass();
}

// `end` is the end of what the caller has recorded as in progress.
int losing(const GpuFunction& function, Range range, Call call, FunctionRef<void()> end) {
  GpuWatches& watches = process.registry.gpu();
  const uint64_t notifications = watches.notifications();
  check(range);  // so that no earlier loss is taken for this call's
  const bool is_named = range != Range::everything();
  const bool is_at_once = function.effect == kFrees || function.effect == kUnmaps;
  trace::Origin origin;
  const Change change{.range = range,
                      .cause = function.effect == kUnmaps ? PINWATCH_UNMAPPED : PINWATCH_FREED,
                      .source = PINWATCH_FROM_HOOK,
                      .stage = is_at_once ? Change::Stage::kAfter : Change::Stage::kOnly,
                      .certain = is_at_once || !is_named,
                      .origin = trace::captured(origin),
                      .reach = is_named ? Change::Reach::kGpu : Change::Reach::kSuspectGpu,
                      .call = function.name};
  if (is_at_once && before_release != nullptr) before_release(range, change.cause, function.name);
  process.registry.post(change);
  const int result = call();
  const SavedErrno saved;
  end();
  check(range);
  if (const auto locked = process.registry.try_lock_mappings()) {
    watches.forget_call(range, function.name);
    // Their next miss orders the copies of the context that follows.
    if (function.effect == kEndsContext || function.effect == kReleasesContext) {
      watches.invalidate_shared();
    }
  }
  keep_checking();
  if (watches.notifications() != notifications) {
    wait_for_deregistrations();
  } else if (result == 0 && is_named && trace::wants_all_changes()) {
    trace::memory_change(change.traced());
  }
  return result;
}

int losing_named(const GpuFunction& function, Range range, Call call,
                 FunctionRef<void()> after_call) {
  const InFlightUnmaps::Ticket ticket = process.in_flight.open(range);
  return losing(function, range, call, [&] {
    after_call();
    process.in_flight.close(ticket);
  });
}

int losing_any(const GpuFunction& function, Call call) {
  begin_unnamed_loss();
  return losing(function, Range::everything(), call, [] { end_unnamed_loss(); });
}

// Some middleware retains and releases the primary context around each operation. While another
// reference has been seen, a release frees nothing. The lock keeps it from becoming the last.
int counting_references(const GpuFunction& function, uint64_t device, Call call) {
  const size_t index = static_cast<uint32_t>(device);
  if (function.effect == kRetainsContext) {
    const int result = call();
    const std::lock_guard guard(state.references_lock);
    if (result == 0 && index < state.references.size()) ++state.references[index];
    return result;
  }
  {
    const std::lock_guard guard(state.references_lock);
    if (function.effect == kEndsContext) {
      state.references = {};
    } else if (index < state.references.size() && state.references[index] != 0 &&
               --state.references[index] != 0) {
      return call();
    }
  }
  return losing_any(function, call);
}

int freeing(GpuSource& source, const GpuFunction& function, uintptr_t address, Call call) {
  const std::optional<GpuBuffer> buffer = source.find(address);
  if (!buffer) return call();
  if (buffer->kind != PINWATCH_MEMORY_HOST) {
    return losing_named(function, buffer->range, call, [&] {
      if (function.effect == kFreesLater) note_queued_free(source, *buffer);
    });
  }
  // The driver may keep the pages. If it does not, the sources for host memory say so.
  trace::Origin origin;
  process.registry.post({.range = buffer->range,
                         .cause = PINWATCH_DISCARDED,
                         .source = PINWATCH_FROM_HOOK,
                         .stage = Change::Stage::kBefore,
                         .origin = trace::captured(origin),
                         .reach = Change::Reach::kCached,
                         .call = function.name});
  return call();
}

int exporting(GpuSource& source, const Arguments& arguments, Call call) {
  const int result = call();
  if (result != 0) return result;
  const SavedErrno saved;
  const Export made{inode_of(*pointer_to<int>(arguments[0])), arguments[1],
                    source.identity_at(arguments[1]).value_or(0)};
  const std::lock_guard guard(state.lock);
  state.exports[state.next_export++ % state.exports.size()] = made;
  return 0;
}

}  // namespace

int intercept(const GpuFunction& function, const Arguments& arguments, Call call) {
  GpuSource* const source = open_source();
  if (source == nullptr) return note_bypass(), call();
  note_end_of_load();
  switch (function.effect) {
    case kUnmaps:
      return losing_named(function, Range::clamped(arguments[0], arguments[1]), call, [] {});
    case kMayFreeAny:
      return losing_any(function, call);
    case kRetainsContext:
      return counting_references(function, arguments[1], call);
    case kEndsContext:
    case kReleasesContext:
      return counting_references(function, arguments[0], call);
    case kExports:
      return exporting(*source, arguments, call);
    case kLooksUp:
      return call();
    default:
      return freeing(*source, function, arguments[0], call);
  }
}

std::optional<uintptr_t> address_of_dmabuf(int descriptor) {
  GpuSource* const source = open_source();
  if (source == nullptr) return std::nullopt;
  const SavedErrno saved;
  const uint64_t inode = inode_of(descriptor);
  std::unique_lock guard(state.lock);
  const auto* const known = std::ranges::find(state.exports, inode, &Export::inode);
  if (known == state.exports.end() || known->identity == 0) return std::nullopt;
  const Export made = *known;
  guard.unlock();
  return source->identity_at(made.address) == made.identity ? std::optional(made.address)
                                                            : std::nullopt;
}

void set_before_release(BeforeRelease* callback) { before_release = callback; }

}  // namespace pinwatch::notifier::gpu
