#include "tests/support/strict_windows.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "base/range.h"
#include "tests/support/pinning_verbs.h"

namespace pinwatch::test::strict_windows {

Traits traits;

namespace {

constexpr uint32_t kFirstWindow = 1 << 23;  // above the index of every region

struct Translation {
  const ibv_pd* domain = nullptr;
  Range bytes;
  unsigned access = 0;
  uint32_t region = 0;
};

struct Pair {
  ibv_qp* theirs = nullptr;
  ibv_qp_state state = IBV_QPS_RESET;
  uint32_t peer = 0;
  unsigned accepts = 0;
};

struct State {
  std::mutex mutex;
  std::map<uint32_t, Translation> translations;  // by key, of regions and of bound windows
  std::map<uint32_t, const ibv_mw*> windows;     // by index
  std::map<uint32_t, Pair> pairs;
  std::map<const ibv_cq*, std::deque<ibv_wc>> completions;
  std::map<const ibv_context*, std::deque<ibv_async_event>> events;
  uint32_t last_pair = 0;
  size_t binds = 0;
  std::atomic<size_t> refusals{0};
};

State& state() {
  static auto* const only = new State;
  return *only;
}

bool is_of_a_window(uint32_t key) { return key >> 8 >= kFirstWindow; }

void raise(ibv_qp& pair, ibv_event_type type) {
  ibv_async_event& event = state().events[pair.context].emplace_back();
  event.element.qp = &pair;
  event.event_type = type;
  eventfd_write(pair.context->async_fd, 1);
}

const Translation* translate(const Pair& pair, uint32_t key, Range bytes, unsigned access) {
  const auto found = state().translations.find(key);
  const bool allows =
      found != state().translations.end() && found->second.domain == pair.theirs->pd &&
      found->second.bytes.contains(bytes) && (found->second.access & access) == access;
  return allows ? &found->second : nullptr;
}

ibv_wc_status transfer(const Pair& pair, const ibv_send_wr& request) {
  const bool writes = request.opcode == IBV_WR_RDMA_WRITE;
  const bool adds = request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  const ibv_sge& piece = *request.sg_list;
  const Range near = Range::clamped(piece.addr, piece.length);
  const Range far = Range::clamped(
      adds ? request.wr.atomic.remote_addr : request.wr.rdma.remote_addr, piece.length);
  if (is_of_a_window(piece.lkey) ||
      translate(pair, piece.lkey, near, writes ? 0 : IBV_ACCESS_LOCAL_WRITE) == nullptr) {
    return IBV_WC_LOC_PROT_ERR;
  }
  const auto peer = state().pairs.find(pair.peer);
  if (peer == state().pairs.end() || peer->second.state == IBV_QPS_ERR) return IBV_WC_RETRY_EXC_ERR;

  unsigned right = writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
  if (adds) right = IBV_ACCESS_REMOTE_ATOMIC;
  const uint32_t rkey = adds ? request.wr.atomic.rkey : request.wr.rdma.rkey;
  const Translation* const target = translate(peer->second, rkey, far, right);
  if (target == nullptr || (peer->second.accepts & right) == 0 ||
      pinning_verbs::faults(far.pointer(), far.size(), target->region)) {
    peer->second.state = IBV_QPS_ERR;
    raise(*peer->second.theirs, IBV_EVENT_QP_ACCESS_ERR);
    return IBV_WC_REM_ACCESS_ERR;
  }
  if (writes) {
    if (traits.drops_writes_to_windows && is_of_a_window(rkey)) return IBV_WC_SUCCESS;
    pinning_verbs::write(far.pointer(),
                         pinning_verbs::read(near.pointer(), near.size(), piece.lkey),
                         target->region);
    return IBV_WC_SUCCESS;
  }
  std::string bytes = pinning_verbs::read(far.pointer(), far.size(), target->region);
  pinning_verbs::write(near.pointer(), bytes, piece.lkey);
  if (!adds) return IBV_WC_SUCCESS;
  uint64_t sum = 0;
  std::memcpy(&sum, bytes.data(), sizeof(sum));
  sum += request.wr.atomic.compare_add;
  std::memcpy(bytes.data(), &sum, sizeof(sum));
  pinning_verbs::write(far.pointer(), bytes, target->region);
  return IBV_WC_SUCCESS;
}

ibv_wc_status bind(const Pair& pair, ibv_mw& window, const ibv_mw_bind_info& wanted) {
  const uint32_t old_key = std::exchange(window.rkey, ibv_inc_rkey(window.rkey));
  const Range bytes = Range::clamped(wanted.addr, wanted.length);
  const bool writes = (wanted.mw_access_flags & ~unsigned{IBV_ACCESS_REMOTE_READ}) != 0;
  const unsigned needed = IBV_ACCESS_MW_BIND | (writes ? IBV_ACCESS_LOCAL_WRITE : 0);
  if (traits.fails_next_bind.exchange(false) ||
      (!bytes.empty() && translate(pair, wanted.mr->lkey, bytes, needed) == nullptr)) {
    return IBV_WC_MW_BIND_ERR;
  }
  ++state().binds;
  if (!traits.keeps_old_keys) state().translations.erase(old_key);
  if (!bytes.empty()) {
    state().translations[window.rkey] = {window.pd, bytes, wanted.mw_access_flags, wanted.mr->lkey};
  }
  return IBV_WC_SUCCESS;
}

template <class Work>
int carry_out(ibv_qp* theirs, uint64_t id, Work work) {
  const std::lock_guard guard(state().mutex);
  Pair& pair = state().pairs.at(theirs->qp_num);
  ibv_wc completion{};
  completion.wr_id = id;
  completion.qp_num = theirs->qp_num;
  completion.status = pair.state == IBV_QPS_RTS ? work(pair) : IBV_WC_WR_FLUSH_ERR;
  if (completion.status != IBV_WC_SUCCESS) pair.state = IBV_QPS_ERR;
  state().completions[theirs->send_cq].push_back(completion);
  return 0;
}

int poll(ibv_cq* queue, int /*room*/, ibv_wc* completion) {
  const std::lock_guard guard(state().mutex);
  std::deque<ibv_wc>& waiting = state().completions[queue];
  if (waiting.empty()) return 0;
  *completion = waiting.front();
  waiting.pop_front();
  return 1;
}

ibv_mw* open_window(ibv_pd* domain, ibv_mw_type type) {
  const std::lock_guard guard(state().mutex);
  if (type != IBV_MW_TYPE_1 || std::ssize(state().windows) >= traits.max_windows) {
    errno = type != IBV_MW_TYPE_1 ? EINVAL : ENOMEM;
    return nullptr;
  }
  uint32_t index = kFirstWindow + static_cast<uint32_t>(state().windows.size());
  if (!state().windows.empty() && state().windows.rbegin()->first >= index) {
    for (index = kFirstWindow; state().windows.contains(index);) ++index;
  }
  auto* const window = new ibv_mw{domain->context, domain, index << 8, index, type};
  state().windows[index] = window;
  return window;
}

int close_window(ibv_mw* window) {
  if (refuses()) return EIO;
  {
    const std::lock_guard guard(state().mutex);
    auto& all = state().translations;
    all.erase(all.lower_bound(window->handle << 8), all.upper_bound(window->handle << 8 | 0xff));
    state().windows.erase(window->handle);
  }
  delete window;
  return 0;
}

}  // namespace

Counts counts() {
  const std::lock_guard guard(state().mutex);
  return {state().windows.size(), state().pairs.size(), state().binds, state().refusals};
}

void raise_on_each_pair(ibv_context* device, ibv_event_type type) {
  const std::lock_guard guard(state().mutex);
  for (const auto& [number, pair] : state().pairs) {
    if (pair.theirs->context == device) raise(*pair.theirs, type);
  }
}

void equip(ibv_context& device) {
  state();  // A thread that waits for another to initialize a static gets EAGAIN in errno.
  if (traits.max_windows == 0) return;
  static ibv_device card{};
  card.transport_type = traits.is_iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
  device.device = &card;
  device.async_fd = eventfd(0, EFD_SEMAPHORE | EFD_NONBLOCK | EFD_CLOEXEC);
  device.ops.alloc_mw = open_window;
  device.ops.dealloc_mw = close_window;
  device.ops.poll_cq = poll;
  device.ops.bind_mw = [](ibv_qp* theirs, ibv_mw* window, ibv_mw_bind* request) {
    if (void (*const work)() = traits.during_next_bind.exchange(nullptr)) work();
    return carry_out(theirs, request->wr_id,
                     [&](const Pair& pair) { return bind(pair, *window, request->bind_info); });
  };
  device.ops.post_send = [](ibv_qp* theirs, ibv_send_wr* request, ibv_send_wr** /*refused*/) {
    return carry_out(theirs, request->wr_id,
                     [&](const Pair& pair) { return transfer(pair, *request); });
  };
}

bool refuses() {
  state().refusals += traits.is_removed ? 1U : 0U;
  return traits.is_removed;
}

void describe(ibv_device_attr& device) {
  if (traits.is_removed) return;
  device.max_mw = traits.max_windows;
  device.device_cap_flags = IBV_DEVICE_MEM_WINDOW;
  device.atomic_cap = IBV_ATOMIC_HCA;
  device.phys_port_cnt = 1;
}

void add_region(const ibv_mr& region, unsigned access) {
  if (traits.max_windows == 0) return;
  const std::lock_guard guard(state().mutex);
  state().translations[region.lkey] = {
      region.pd, Range::clamped(address_of(region.addr), region.length), access, region.lkey};
}

bool remove_region(const ibv_mr& region) {
  if (traits.max_windows == 0) return true;
  const std::lock_guard guard(state().mutex);
  auto& all = state().translations;
  const auto is_over_it = [&](const auto& window) { return window.second.region == region.lkey; };
  if (std::any_of(all.lower_bound(kFirstWindow << 8), all.end(), is_over_it)) return false;
  all.erase(region.lkey);
  return true;
}

bool add_pair(ibv_qp& pair) {
  if (traits.max_windows == 0) return true;
  const std::lock_guard guard(state().mutex);
  if (state().pairs.size() >= traits.max_pairs) return false;
  state().pairs[pair.qp_num = ++state().last_pair] = {&pair};
  return true;
}

void remove_pair(const ibv_qp& pair) {
  const std::lock_guard guard(state().mutex);
  state().pairs.erase(pair.qp_num);
  state().completions.erase(pair.send_cq);
  std::erase_if(state().events[pair.context],
                [&](const auto& event) { return event.element.qp == &pair; });
}

bool uses(const ibv_pd* domain) {
  const std::lock_guard guard(state().mutex);
  return std::ranges::any_of(state().windows,
                             [&](const auto& window) { return window.second->pd == domain; }) ||
         std::ranges::any_of(state().pairs,
                             [&](const auto& pair) { return pair.second.theirs->pd == domain; }) ||
         std::ranges::any_of(state().translations,
                             [&](const auto& key) { return key.second.domain == domain; });
}

// The name in brackets is a macro too.
#pragma GCC visibility push(default)
extern "C" {

int(ibv_query_port)(ibv_context* /*context*/, uint8_t /*number*/, _compat_ibv_port_attr* older) {
  while (traits.port_hangs) pause();
  reinterpret_cast<ibv_port_attr*>(older)->state =
      traits.port_is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  return 0;
}

int ibv_query_gid(ibv_context* /*context*/, uint8_t /*port*/, int /*index*/, ibv_gid* gid) {
  *gid = {};
  return 0;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  const std::lock_guard guard(state().mutex);
  Pair& pair = state().pairs.at(qp->qp_num);
  if ((attr_mask & IBV_QP_STATE) != 0) qp->state = pair.state = attr->qp_state;
  if ((attr_mask & IBV_QP_DEST_QPN) != 0) pair.peer = attr->dest_qp_num;
  if ((attr_mask & IBV_QP_ACCESS_FLAGS) != 0) pair.accepts = attr->qp_access_flags;
  return 0;
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int /*attr_mask*/,
                 ibv_qp_init_attr* /*init_attr*/) {
  const std::lock_guard guard(state().mutex);
  attr->qp_state = state().pairs.at(qp->qp_num).state;
  return 0;
}

// It never waits.
int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  const std::lock_guard guard(state().mutex);
  std::deque<ibv_async_event>& waiting = state().events[context];
  eventfd_t one = 0;
  if (eventfd_read(context->async_fd, &one) != 0 || waiting.empty()) return errno = EAGAIN, -1;
  *event = waiting.front();
  waiting.pop_front();
  return 0;
}

void ibv_ack_async_event(ibv_async_event* event) { ++event->element.qp->events_completed; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace pinwatch::test::strict_windows
