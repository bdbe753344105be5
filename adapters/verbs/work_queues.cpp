#include "adapters/verbs/work_queues.h"

#include "adapters/preload.h"
#include "base/containers/index.h"
#include "trace/trace.h"

namespace pinwatch::preload::work_queues {
namespace {

using sanitizer::Locked;
using sanitizer::Transfer;

struct State {
  Table<SharedQueue> shared_queues;  // by address
  Table<Pair> pairs;                 // by number
};
PINWATCH_FORK_WIPED(State, state);

size_t capacity_of(size_t requests, size_t pieces) { return 2 * (requests + 1) * (pieces + 1); }

Pair* find_pair(const ibv_context& device, uint32_t number) {
  return state.pairs.find(number, [&](const Pair& pair) { return pair.device == &device; });
}

// Each of these completes its requests in the order of their posts.
bool is_followed(const ibv_qp& pair) {
  const auto is_seen = [](const ibv_cq* queue) { return find_shared(queue) != nullptr; };
  if (pair.qp_type == IBV_QPT_XRC_SEND) return is_seen(pair.send_cq);
  return (pair.qp_type == IBV_QPT_RC || pair.qp_type == IBV_QPT_UC || pair.qp_type == IBV_QPT_UD ||
          pair.qp_type == IBV_QPT_RAW_PACKET) &&
         is_seen(pair.send_cq) && is_seen(pair.recv_cq);
}

void end_requests(Pair& pair) {
  pair.sends.end_all();
  pair.receives.end_all();
}

void erase(Pair* pair) {
  if (pair == nullptr) return;
  end_requests(*pair);
  state.pairs.erase(*pair);
}

void erase(SharedQueue* shared) {
  if (shared == nullptr) return;
  shared->end_all();
  state.shared_queues.erase(*shared);
}

// A send also completes those that were posted before it. If it is one that we did not see posted,
// it is not known how many those are, and all that have no completion of their own to come end.
void end_send(WorkQueue& queue, uint64_t id) {
  const Transfer* first = queue.find(
      [&](const Transfer& other) { return other.request.is_signalled && other.request.id == id; });
  const uint64_t serial = first != nullptr ? first->request.serial : 0;
  queue.end_while([&](const Transfer& oldest) {
    return serial != 0 ? oldest.request.serial <= serial : !oldest.request.is_signalled;
  });
}

// Of the requests that share the id, the one that failed is the last up to the first signalled one,
// or lies before that.
std::optional<trace::Event> remote_access_error(const WorkQueue& sends, uint64_t id) {
  const Transfer* failed = nullptr;
  size_t length = 0;
  sends.find([&](const Transfer& piece) {
    const bool is_same = failed != nullptr && piece.request.serial == failed->request.serial;
    if (!is_same && failed != nullptr && failed->request.is_signalled) return true;
    if (piece.request.id != id || piece.request.operation == trace::Operation::kSend) return false;
    length = (is_same ? length : 0) + piece.bytes.size();
    failed = &piece;
    return false;
  });
  if (failed == nullptr) return std::nullopt;
  const sanitizer::Request& request = failed->request;
  const Range remote = Range::clamped(request.remote_address, std::max<size_t>(length, 1));
  return trace::Event{
      {.type = trace::Type::kRemoteAccessError,
       .operation = request.operation,
       .thread = sys::thread_id(),
       .range = remote,
       .registration = {.range = remote, .rkey = request.rkey, .kind = trace::Kind::kVerbs}},
      {.own = failed->posted_at}};
}

// A failed completion does not say which queue it is of. After it, the device flushes them all.
std::optional<trace::Event> complete_one(const ibv_context& device, const ibv_wc& completion) {
  const Locked locked;
  Pair* pair = find_pair(device, completion.qp_num);
  if (pair == nullptr) return std::nullopt;
  const bool failed = completion.status != IBV_WC_SUCCESS;
  if (failed || (completion.opcode & IBV_WC_RECV) != 0) {
    SharedQueue* shared = find_shared(pair->shared);
    (shared != nullptr ? *shared : pair->receives).end_oldest_with(completion.wr_id);
  } else {
    end_send(pair->sends, completion.wr_id);
  }
  if (!failed) return std::nullopt;
  const auto error = completion.status == IBV_WC_REM_ACCESS_ERR
                         ? remote_access_error(pair->sends, completion.wr_id)
                         : std::nullopt;
  end_requests(*pair);
  return error;
}

}  // namespace

void add_shared(const void* queue, const ibv_context* device, const ibv_srq_attr& shape) {
  if (!trace::active()) return;
  const Locked locked;
  erase(find_shared(queue));
  if (SharedQueue* added = state.shared_queues.add(address_of(queue), sanitizer::arena())) {
    added->device = device;
    added->capacity = capacity_of(shape.max_wr, shape.max_sge);
  }
}

void add(const ibv_qp* pair, const ibv_qp_cap& shape, bool signals_all) {
  if (!trace::active()) return;
  const Locked locked;
  erase(find_pair(*pair->context, pair->qp_num));
  SharedQueue* shared = find_shared(pair->srq);
  Pair* added = is_followed(*pair) ? state.pairs.add(pair->qp_num, sanitizer::arena()) : nullptr;
  if (shared != nullptr) shared->has_unfollowed_pair |= added == nullptr;
  if (added == nullptr) return;
  added->device = pair->context;
  added->sends.capacity = capacity_of(shape.max_send_wr, shape.max_send_sge);
  added->receives.capacity = capacity_of(shape.max_recv_wr, shape.max_recv_sge);
  added->shared = pair->srq;
  added->completions = {pair->send_cq, pair->recv_cq};
  added->signals_all = signals_all;
}

void forget_shared(const void* queue) {
  const Locked locked;
  erase(find_shared(queue));
}

void forget(const ibv_qp& pair) {
  const Locked locked;
  erase(find_pair(*pair.context, pair.qp_num));
}

void forget_all_of(const ibv_context& device) {
  const Locked locked;
  const auto is_its = [&](const auto& queue) { return queue.device == &device; };
  while (Pair* pair = state.pairs.find_if(is_its)) erase(pair);
  while (SharedQueue* shared = state.shared_queues.find_if(is_its)) erase(shared);
}

void stop_following(const ibv_cq* completions) {
  forget_shared(completions);
  const auto uses_it = [&](const Pair& pair) {
    return std::ranges::count(pair.completions, completions) != 0;
  };
  while (true) {
    std::optional<Locked> locked(std::in_place);
    Pair* const pair = state.pairs.find_if(uses_it);
    if (pair == nullptr) return;
    const uint64_t number = Table<Pair>::number_of(*pair);
    if (SharedQueue* shared = find_shared(pair->shared)) shared->has_unfollowed_pair = true;
    erase(pair);
    locked.reset();
    if (sanitizes()) trace::unfollowed(trace::Gap::kDirectQueuePair, number);
  }
}

void note_state(const ibv_qp& pair, ibv_qp_state new_state) {
  std::optional<Locked> locked(std::in_place);
  Pair* known = find_pair(*pair.context, pair.qp_num);
  if (known == nullptr) {
    locked.reset();
    if (new_state == IBV_QPS_RTR && sanitizes()) {
      trace::unfollowed(trace::Gap::kQueuePair, pair.qp_num);
    }
    return;
  }
  known->has_failed = new_state == IBV_QPS_ERR;
  if (new_state == IBV_QPS_ERR || new_state == IBV_QPS_RESET) end_requests(*known);
}

Pair* find(const ibv_qp& pair) {
  Pair* known = find_pair(*pair.context, pair.qp_num);
  return known != nullptr && !known->has_failed ? known : nullptr;
}

SharedQueue* find_shared(const void* queue) { return state.shared_queues.find(address_of(queue)); }

bool can_be_received(Transfer& of_shared_queue) {
  const auto& shared = static_cast<const SharedQueue&>(*of_shared_queue.queue);
  const auto* theirs = pointer_to<ibv_srq>(shared.key.start);
  const auto takes_from_it = [&](const Pair& pair) { return pair.shared == theirs; };
  return !shared.has_unfollowed_pair && state.pairs.find_if(takes_from_it) != nullptr;
}

// Without the sanitizer no post has a stack, and that of the poll stands in for it.
void complete(const ibv_context& device, std::span<const ibv_wc> completions) {
  for (const ibv_wc& completion : completions) {
    std::optional<trace::Event> error = complete_one(device, completion);
    if (!error) continue;
    if (error->stacks.own == trace::Stack::kNone) error->stacks.own = trace::current_stack();
    trace::write(*error);
  }
}

}  // namespace pinwatch::preload::work_queues
