#include "adapters/verbs/failures.h"

#include <poll.h>

#include <cinttypes>
#include <cstdio>
#include <mutex>

#include "adapters/verbs/posts.h"
#include "base/containers/handoff_stack.h"
#include "base/containers/index.h"
#include "base/libibverbs.h"
#include "base/lock.h"
#include "trace/trace.h"

namespace pinwatch::preload::failures {
namespace {

constexpr sys::Nanos kSoonest = 10 * sys::kMillisecond;

struct Pair : IntervalNode<Pair> {
  ibv_qp* theirs = nullptr;
  // Once it is known to have failed, and not why. The first empty poll may have begun before that.
  int polls_to_wait = 0;
  Pair* next_in_stack = nullptr;
};

// One that has had a key revoked.
struct Device : IntervalNode<Device> {
  ibv_context* context = nullptr;
  bool is_soft_roce = false;
  bool had_event = false;
  List<RevokedKey, &RevokedKey::link> keys;
  sys::Nanos revoked_at = 0;
  sys::Nanos due = 0;  // for the next look
};

struct State {
  Lock<LockRank::kFailures> lock;  // no hook takes it
  Arena arena;
  Table<Pair> pairs;                      // by their numbers
  Table<Device> devices;                  // by the address of the context
  std::atomic<size_t> suspects{0};        // pairs that wait for polls; relaxed
  std::atomic<sys::Nanos> poller_due{0};  // for a poller's next look, or 0 with no key; relaxed
};
PINWATCH_FORK_WIPED(State, state);

Pair* find(const ibv_context& device, uint32_t number) {
  return state.pairs.find(number,
                          [&](const Pair& pair) { return pair.theirs->context == &device; });
}

void erase(Pair& pair) {
  if (pair.polls_to_wait != 0) --state.suspects;
  state.pairs.erase(pair);
}

// There a peer's orderly close ends a pair in the same way as an access error.
bool is_iwarp(const Pair& pair) {
  return pair.theirs->context->device->transport_type == IBV_TRANSPORT_IWARP;
}

void suspect(Pair& pair) {
  if (pair.polls_to_wait != 0) return;
  if (is_iwarp(pair)) return erase(pair);
  pair.polls_to_wait = 2;
  ++state.suspects;
}

void forget_suspects_of(const Device& device) {
  const auto is_one = [&](const Pair& pair) {
    return pair.polls_to_wait != 0 && pair.theirs->context == device.context;
  };
  for (Pair* pair = nullptr;
       state.suspects != 0 && (pair = state.pairs.find_if(is_one)) != nullptr;) {
    erase(*pair);
  }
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
  trace::log(line.data());
  while (RevokedKey* key = device->keys.take_first()) key->region = nullptr;
  forget_suspects_of(*device);
}

// Whether an event has come since the last call, which the program has not read.
bool has_new_event(Device& device) {
  pollfd events{device.context->async_fd, POLLIN, 0};
  const timespec no_wait{};
  const bool has_event = sys::call(SYS_ppoll, &events, 1, &no_wait, nullptr, 0) > 0;
  return !std::exchange(device.had_event, has_event) && has_event;
}

// `visit` may erase the pair.
template <class Visit>
void for_each_failed(const Device& device, Visit visit) {
  HandoffStack<Pair> failed;
  state.pairs.for_each([&](Pair& pair) {
    if (pair.theirs->context == device.context &&
        (pair.polls_to_wait != 0 || libibverbs::is_in_error(*pair.theirs))) {
      failed.push(pair);
    }
  });
  failed.drain(visit);
}

// On a card each query is a command to its firmware, so as a rule we ask only after an event. A
// pair with a shared receive queue raises one whatever has ended it.
void look_at(Device& device, bool also_without_an_event = false) {
  const bool has_event = has_new_event(device);
  if (!has_event && !also_without_an_event) return;
  bool is_certain = false;
  for_each_failed(device, [&](Pair& pair) {
    is_certain |= has_event && pair.theirs->srq == nullptr && !is_iwarp(pair);
    suspect(pair);
  });
  if (is_certain) report(&device);
  if (device.keys.empty()) forget_suspects_of(device);
}

// Null if it has no key listed.
Device* with_keys(const ibv_context& context) {
  Device* const device = state.devices.find(address_of(&context));
  return device != nullptr && !device->keys.empty() ? device : nullptr;
}

// A peer may die of the error, and its launcher then kills us before the worker thread's next look.
// A thread that has found no completion has time to spare, of which this takes about 1 %.
void look_between_polls() {
  const sys::Nanos due = state.poller_due.load(std::memory_order_relaxed);
  if (due == 0 || sys::now() < due) return;
  const CallerState caller;
  if (!state.lock.try_lock_for(0)) return;
  const std::lock_guard guard(state.lock, std::adopt_lock);
  const sys::Nanos start = sys::now(CLOCK_THREAD_CPUTIME_ID);
  bool has_keys = false;
  state.devices.for_each([&](Device& device) {
    if (!device.keys.empty()) look_at(device, device.is_soft_roce);
    has_keys |= !device.keys.empty();
  });
  const sys::Nanos spent = sys::now(CLOCK_THREAD_CPUTIME_ID) - start;
  const sys::Nanos pause = std::max(sys::kMillisecond / 4, 100 * spent);
  state.poller_due.store(has_keys ? sys::now() + pause : 0, std::memory_order_relaxed);
}

// There is a timeout, because a signal handler may have interrupted the lock's holder to exit.
[[gnu::destructor]] void unload() {
  if (!state.lock.try_lock_for(kSoonest)) return;
  const std::lock_guard guard(state.lock, std::adopt_lock);
  state.devices.for_each([](Device& device) { look_at(device); });
}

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
    for_each_failed(*device, erase);  // we have not seen their completions
  }
  if (device->keys.empty()) look_at(*device);  // what has failed already is not due to this key
  key = {&region, call, {}};
  device->keys.append(key);
  device->revoked_at = sys::now();
  device->due = std::min(device->due, device->revoked_at + kSoonest);
  if (state.poller_due == 0) state.poller_due = device->revoked_at;
}

void remove(RevokedKey& key) {
  const std::lock_guard guard(state.lock);
  if (key.region == nullptr) return;
  Device& device = *state.devices.find(address_of(key.region->context));
  look_at(device);
  if (std::exchange(key.region, nullptr) != nullptr) device.keys.remove(key);
  if (device.keys.empty()) forget_suspects_of(device);
}

void note_connected(ibv_qp& pair) {
  const std::lock_guard guard(state.lock);
  if (find(*pair.context, pair.qp_num) != nullptr) return;
  if (Pair* added = state.pairs.add(pair.qp_num, state.arena)) added->theirs = &pair;
}

void forget(const ibv_qp& pair) {
  const CallerState caller;
  const std::lock_guard guard(state.lock);
  if (Device* device = with_keys(*pair.context)) look_at(*device);
  if (Pair* known = find(*pair.context, pair.qp_num)) erase(*known);
}

void forget_all_of(const ibv_context& device) {
  const std::lock_guard guard(state.lock);
  const auto is_its = [&](const Pair& pair) { return pair.theirs->context == &device; };
  while (Pair* pair = state.pairs.find_if(is_its)) erase(*pair);
  if (Device* known = state.devices.find(address_of(&device))) state.devices.erase(*known);
}

// The first error of a queue pair decides. A flush may be left over from before the pair was reset.
// A remote access error is the peer's to explain, which may be another pair of this process.
// Soft-RoCE in Linux 6.1 gives an operation error for a bad lkey.
void note_completions(const ibv_cq& queue, std::span<const ibv_wc> completions) {
  for (const ibv_wc& completion : completions) {
    const ibv_wc_status status = completion.status;
    if (status == IBV_WC_SUCCESS) continue;
    const CallerState caller;
    const std::lock_guard guard(state.lock);
    Pair* const pair = find(*queue.context, completion.qp_num);
    if (pair == nullptr) continue;
    Device* const revoking = with_keys(*queue.context);
    if (status == IBV_WC_WR_FLUSH_ERR && revoking != nullptr) {
      if (pair->polls_to_wait == 0 && !libibverbs::is_in_error(*pair->theirs)) continue;
      if (pair->theirs->send_cq != &queue || is_iwarp(*pair)) {
        suspect(*pair);
        continue;
      }
    }
    erase(*pair);
    if (status == IBV_WC_LOC_PROT_ERR || status == IBV_WC_LOC_ACCESS_ERR ||
        status == IBV_WC_LOC_QP_OP_ERR || status == IBV_WC_WR_FLUSH_ERR) {
      report(revoking);
    } else if (status == IBV_WC_REM_ACCESS_ERR && revoking != nullptr) {
      sys::poll_until(5 * sys::kMillisecond, [&] {
        bool has_responder = false;
        for_each_failed(*revoking, [&](Pair& responder) {
          erase(responder);
          has_responder = true;
        });
        if (has_responder) report(revoking);
        return has_responder;
      });
    }
  }
}

void note_empty(const ibv_cq& queue) {
  look_between_polls();
  if (state.suspects.load(std::memory_order_relaxed) == 0) return;
  const CallerState caller;
  const std::lock_guard guard(state.lock);
  Pair* const pair = state.pairs.find_if([&](const Pair& other) {
    return other.polls_to_wait != 0 && other.theirs->send_cq == &queue;
  });
  if (pair == nullptr || std::exchange(pair->polls_to_wait, 1) == 2) return;
  erase(*pair);
  report(with_keys(*queue.context));
}

void note_access_error(const ibv_qp& pair) {
  const std::lock_guard guard(state.lock);
  if (Pair* known = find(*pair.context, pair.qp_num)) erase(*known);
  report(with_keys(*pair.context));
}

// A launcher soon kills a job with a failed rank, so it looks often while a revocation is recent.
// Soft-RoCE raises no event in Linux 6.1, and answers a query at once.
sys::Nanos look() {
  if (!state.lock.try_lock_for(kSoonest)) return sys::now() + kSoonest;
  const std::lock_guard guard(state.lock, std::adopt_lock);
  sys::Nanos due = sys::kNever;
  state.devices.for_each([&](Device& device) {
    if (device.keys.empty()) return;
    if (sys::now() >= device.due) {
      look_at(device, device.is_soft_roce);
      device.due = sys::now() + std::max(kSoonest, (sys::now() - device.revoked_at) / 50);
    }
    due = std::min(due, device.due);
  });
  return due;
}

}  // namespace pinwatch::preload::failures
