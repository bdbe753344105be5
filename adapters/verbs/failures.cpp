#include "adapters/verbs/failures.h"

#include <poll.h>

#include <cinttypes>
#include <cstdio>
#include <mutex>

#include "adapters/verbs/posts.h"
#include "base/containers/index.h"
#include "base/libibverbs.h"
#include "base/lock.h"

namespace pinwatch::preload::failures {
namespace {

struct Pair : IntervalNode<Pair> {
  ibv_qp* theirs = nullptr;
};

// One that has had a key revoked.
struct Device : IntervalNode<Device> {
  ibv_context* context = nullptr;
  bool is_soft_roce = false;
  bool had_event = false;
  List<RevokedKey, &RevokedKey::link> keys;
  sys::Nanos revoked_at = 0;
};

struct State {
  Lock<LockRank::kFailures> lock;  // no hook takes it
  Arena arena;
  Table<Pair> pairs;      // by their numbers
  Table<Device> devices;  // by the address of the context
};
PINWATCH_FORK_WIPED(State, state);

Pair* find(const ibv_context& device, uint32_t number) {
  return state.pairs.find(number,
                          [&](const Pair& pair) { return pair.theirs->context == &device; });
}

// The keys are named only once, however many requests and queue pairs fail after that.
void report(Device* device) {
  const RevokedKey* const newest = device != nullptr ? device->keys.last() : nullptr;
  if (newest == nullptr) return;
  const ibv_mr& region = *newest->region;
  std::array<char, 400> line{};
  std::snprintf(line.data(), line.size(),
                "a transfer failed after rkey %#x (lkey %#x) was revoked in process %d, because %s "
                "took its memory, %#" PRIxPTR "-%#" PRIxPTR
                ", while it was registered%s. For that call's stack, start the program with "
                "`pinwatch run --`.",
                region.rkey, region.lkey, sys::process_id(), newest->call, address_of(region.addr),
                address_of(region.addr) + region.length,
                newest != device->keys.first() ? " (older keys are revoked too)" : "");
  sys::print_error(line.data());
  while (RevokedKey* key = device->keys.take_first()) key->region = nullptr;
}

// On a card each query is a command to its firmware, so we ask only when an event has come that the
// program has not read. Soft-RoCE raises none in Linux 6.1, and answers at once.
bool may_have_failed(Device& device) {
  if (device.is_soft_roce) return true;
  pollfd events{device.context->async_fd, POLLIN, 0};
  const timespec no_wait{};
  const bool has_event = sys::call(SYS_ppoll, &events, 1, &no_wait, nullptr, 0) > 0;
  return !std::exchange(device.had_event, has_event) && has_event;
}

// Returns whether any has failed. With no key listed, that is forgotten without a word.
bool look_at(Device& device) {
  if (!may_have_failed(device)) return false;
  const auto has_failed = [&](const Pair& pair) {
    return pair.theirs->context == device.context && libibverbs::is_in_error(*pair.theirs);
  };
  bool any = false;
  for (Pair* pair = nullptr; (pair = state.pairs.find_if(has_failed)) != nullptr; any = true)
    state.pairs.erase(*pair);
  if (any) report(&device);
  return any;
}

// Null if it has no key listed.
Device* with_keys(const ibv_context& context) {
  Device* const device = state.devices.find(address_of(&context));
  return device != nullptr && !device->keys.empty() ? device : nullptr;
}

[[gnu::destructor]] void unload() { look(); }

}  // namespace

void add(RevokedKey& key, const ibv_mr& region, const char* call) {
  const std::lock_guard guard(state.lock);
  Device* device = state.devices.find(address_of(region.context));
  if (device == nullptr) {
    if ((device = state.devices.add(address_of(region.context), state.arena)) == nullptr) return;
    device->context = region.context;
    device->is_soft_roce =
        libibverbs::attributes_of(region.context).orig_attr.vendor_id == 0xffffff;
    follow_polls_of(*region.context);
  }
  if (device->keys.empty()) look_at(*device);  // what has failed already is not due to this key
  key = {&region, call, {}};
  device->keys.append(key);
  device->revoked_at = sys::now();
}

void remove(RevokedKey& key) {
  const std::lock_guard guard(state.lock);
  if (key.region == nullptr) return;
  Device& device = *state.devices.find(address_of(key.region->context));
  look_at(device);
  if (std::exchange(key.region, nullptr) != nullptr) device.keys.remove(key);
}

void note_connected(ibv_qp& pair) {
  const std::lock_guard guard(state.lock);
  if (find(*pair.context, pair.qp_num) != nullptr) return;
  if (Pair* added = state.pairs.add(pair.qp_num, state.arena)) added->theirs = &pair;
}

void forget(const ibv_qp& pair) {
  const CallerState caller;
  const std::lock_guard guard(state.lock);
  Pair* const known = find(*pair.context, pair.qp_num);
  if (known == nullptr) return;
  Device* const device = with_keys(*pair.context);
  if (device != nullptr && may_have_failed(*device) && libibverbs::is_in_error(*known->theirs))
    report(device);
  state.pairs.erase(*known);
}

void forget_all_of(const ibv_context& device) {
  const std::lock_guard guard(state.lock);
  const auto is_its = [&](const Pair& pair) { return pair.theirs->context == &device; };
  while (Pair* pair = state.pairs.find_if(is_its)) state.pairs.erase(*pair);
  if (Device* known = state.devices.find(address_of(&device))) state.devices.erase(*known);
}

// The first error of a queue pair decides. A flush with no error before it comes to a responder. A
// remote access error is the peer's to explain, which may be another queue pair of this process.
// Soft-RoCE in Linux 6.1 gives an operation error for a bad lkey.
void note_completions(const ibv_context& device, std::span<const ibv_wc> completions) {
  for (const ibv_wc& completion : completions) {
    const ibv_wc_status status = completion.status;
    if (status == IBV_WC_SUCCESS) continue;
    const CallerState caller;
    const std::lock_guard guard(state.lock);
    Pair* const pair = find(device, completion.qp_num);
    if (pair == nullptr) continue;
    state.pairs.erase(*pair);
    Device* const revoking = with_keys(device);
    if (status == IBV_WC_LOC_PROT_ERR || status == IBV_WC_LOC_ACCESS_ERR ||
        status == IBV_WC_LOC_QP_OP_ERR || status == IBV_WC_WR_FLUSH_ERR) {
      report(revoking);
    } else if (status == IBV_WC_REM_ACCESS_ERR && revoking != nullptr) {
      sys::poll_until(5 * sys::kMillisecond, [&] { return look_at(*revoking); });
    }
  }
}

void note_access_error(const ibv_qp& pair) {
  const std::lock_guard guard(state.lock);
  if (Pair* known = find(*pair.context, pair.qp_num)) state.pairs.erase(*known);
  report(with_keys(*pair.context));
}

// A launcher soon kills a job with a failed rank, so it looks often while a revocation is recent.
// There is a timeout, because a signal handler may have interrupted the lock's holder to exit.
sys::Nanos look() {
  constexpr sys::Nanos kSoonest = 10 * sys::kMillisecond;
  if (!state.lock.try_lock_for(kSoonest)) return sys::now() + kSoonest;
  const std::lock_guard guard(state.lock, std::adopt_lock);
  sys::Nanos due = sys::kNever;
  state.devices.for_each([&](Device& device) {
    if (device.keys.empty() || look_at(device)) return;
    due = std::min(due, sys::now() + std::max(kSoonest, (sys::now() - device.revoked_at) / 50));
  });
  return due;
}

}  // namespace pinwatch::preload::failures
