// What an intercepted call of a GPU's driver does to the watches.
//
// Before the call, the cached regions on its buffers become invalid. Afterwards the driver is asked
// which buffers have gone. So a call that fails, or frees less than it might, revokes no key.
#include <mutex>

#include "notifier/gpu/buffers.h"
#include "notifier/gpu/gpu.h"
#include "notifier/gpu/interception.h"
#include "runtime/pin_budget.h"
#include "trace/trace.h"

namespace pinwatch::notifier::gpu {
namespace {

using enum GpuFunction::Effect;
using Call = FunctionRef<int()>;

struct Export {
  uint64_t inode;
  uintptr_t address;
  uint64_t identity;
};

struct State {
  Lock<LockRank::kLeaf> lock;  // for the next two
  std::array<Export, 1024> exports{};
  size_t next_export = 0;
  Lock<LockRank::kHandle> references_lock;
  std::array<uint64_t, 64> references{};  // by device: no more than its primary context has
};
PINWATCH_FORK_WIPED(State, state);

constinit BeforeRelease* before_release = nullptr;  // it is set before the program starts
constinit std::atomic<bool> orders_new_contexts{false};

// No kernel can have been launched in a new context, so its lock can be taken.
int beginning_context(uintptr_t place, Call call) {
  const int result = call();
  const SavedErrno saved;
  if (result == 0 && orders_new_contexts.load()) {
    driver::order_copies_in(*pointer_to<uint64_t>(place));
  }
  return result;
}

int losing(const GpuFunction& function, Range range, Call call) {
  const uint64_t notifications = buffers.notifications();
  check(range);  // so that no earlier loss is taken for this call's
  const bool is_named = range != Range::everything();
  const bool is_at_once = function.effect == kFrees || function.effect == kUnmaps;
  // Code that bypasses the hooks may queue a free meanwhile, whose memory is still in use.
  const Change change{.range = range,
                      .cause = function.effect == kUnmaps ? PINWATCH_UNMAPPED : PINWATCH_FREED,
                      .source = PINWATCH_FROM_HOOK,
                      .stage = is_at_once ? Change::Stage::kAfter : Change::Stage::kOnly,
                      .certain = is_at_once || (!is_named && !is_bypassed()),
                      .origin = trace::captured(),
                      .call = function.name,
                      .caller = this_thread()};
  if (is_at_once && before_release != nullptr) before_release(range, change.cause, function.name);
  if (const Registry::Guard guard = registry.try_lock(sys::kNever)) buffers.expect(change);
  const int result = call();
  const SavedErrno saved;
  check(range);
  if (const Registry::Guard guard = registry.try_lock()) {
    if (function.effect != kFreesLater || result != 0) buffers.forget_call(change);
  }
  if (buffers.notifications() != notifications) {
    // A registration holds freed memory, which the program may want to allocate next.
    pin_budget::wait_for_deregistrations();
  } else if (result == 0 && is_named && trace::wants_all_changes()) {
    trace::memory_change(change.traced());
  }
  return result;
}

int retaining(const Arguments& arguments, Call call) {
  const size_t index = static_cast<uint32_t>(arguments[1]);
  const bool is_new =
      orders_new_contexts.load() && !driver::has_primary_context(static_cast<int>(index));
  const int result = is_new ? beginning_context(arguments[0], call) : call();
  const std::lock_guard guard(state.references_lock);
  if (result == 0 && index < state.references.size()) ++state.references[index];
  return result;
}

// Some middleware retains and releases the primary context around each operation. While another
// reference has been seen, a release frees nothing. The lock keeps it from becoming the last.
int ending_context(const GpuFunction& function, uint64_t device, Call call) {
  const size_t index = static_cast<uint32_t>(device);
  {
    const std::lock_guard guard(state.references_lock);
    if (function.effect == kEndsContext) {
      state.references = {};
    } else if (index < state.references.size() && state.references[index] != 0 &&
               --state.references[index] != 0) {
      return call();
    }
  }
  return losing(function, Range::everything(), call);
}

int freeing(const GpuFunction& function, uintptr_t address, Call call) {
  const std::optional<GpuBuffer> buffer = driver::find(address);
  if (!buffer) return call();
  if (buffer->kind != PINWATCH_MEMORY_HOST) return losing(function, buffer->range, call);
  // The driver may keep the pages. If it does not, the sources for host memory say so.
  registry.post({.range = buffer->range,
                 .cause = PINWATCH_DISCARDED,
                 .source = PINWATCH_FROM_HOOK,
                 .stage = Change::Stage::kBefore,
                 .origin = trace::captured(),
                 .reach = Change::Reach::kCached,
                 .call = function.name});
  return call();
}

int exporting(const Arguments& arguments, Call call) {
  const int result = call();
  if (result != 0) return result;
  const SavedErrno saved;
  const Export made{inode_of(*pointer_to<int>(arguments[0])), arguments[1],
                    driver::identity_at(arguments[1]).value_or(0)};
  const std::lock_guard guard(state.lock);
  state.exports[state.next_export++ % state.exports.size()] = made;
  return 0;
}

}  // namespace

int intercept(const GpuFunction& function, const Arguments& arguments, Call call) {
  if (!has_driver()) {
    note_bypass();
    return call();
  }
  switch (function.effect) {
    case kUnmaps:
      return losing(function, Range::clamped(arguments[0], arguments[1]), call);
    case kMayFreeAny:
      return losing(function, Range::everything(), call);
    case kCreatesContext:
      return beginning_context(arguments[0], call);
    case kRetainsContext:
      return retaining(arguments, call);
    case kEndsContext:
    case kReleasesContext:
      return ending_context(function, arguments[0], call);
    case kExports:
      return exporting(arguments, call);
    case kLooksUp:
      return call();
    default:
      return freeing(function, arguments[0], call);
  }
}

std::optional<uintptr_t> address_of_dmabuf(int descriptor) {
  if (!has_driver()) return std::nullopt;
  const SavedErrno saved;
  const uint64_t inode = inode_of(descriptor);
  std::unique_lock guard(state.lock);
  const auto* const known = std::ranges::find(state.exports, inode, &Export::inode);
  if (known == state.exports.end() || known->identity == 0) return std::nullopt;
  const Export made = *known;
  guard.unlock();
  return driver::identity_at(made.address) == made.identity ? std::optional(made.address)
                                                            : std::nullopt;
}

// A context that begins between the two steps is seen by at least one.
void order_copies_in_contexts() {
  orders_new_contexts.store(true);
  const CallerState caller;
  if (has_driver()) driver::order_copies_in_all_contexts();
}

void set_before_release(BeforeRelease* callback) { before_release = callback; }

}  // namespace pinwatch::notifier::gpu
