#include "adapters/verbs/posts.h"

#include <span>
#include <tuple>

#include "adapters/detours.h"
#include "adapters/preload.h"
#include "adapters/verbs/failures.h"
#include "adapters/verbs/work_queues.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

using sanitizer::Post;
using sanitizer::Request;
using trace::Operation;
using work_queues::Pair;
using work_queues::WorkQueue;

void add_pieces(Post& post, WorkQueue* queue, const Request& request, const ibv_context* device,
                std::span<const ibv_sge> pieces) {
  if (queue != nullptr) {
    queue->end_while([&](const sanitizer::Transfer&) { return queue->size() > queue->capacity; });
    if (pieces.empty()) post.add(*queue, request, {});
  }
  for (const ibv_sge& piece : pieces) {
    post.add(queue, request, Range::clamped(piece.addr, piece.length), address_of(device),
             piece.lkey);
  }
}

// ---- Chains of work requests

bool is_signalled(const Pair* pair, unsigned flags) {
  return (flags & IBV_SEND_SIGNALED) != 0 || (pair != nullptr && pair->signals_all);
}

WorkQueue* queue_for(const ibv_qp& theirs, const ibv_send_wr* /*kind*/) {
  Pair* pair = work_queues::find(theirs);
  return pair != nullptr ? &pair->sends : nullptr;
}
WorkQueue* queue_for(const ibv_qp& theirs, const ibv_recv_wr* /*kind*/) {
  Pair* pair = work_queues::find(theirs);
  return pair != nullptr ? &pair->receives : nullptr;
}
WorkQueue* queue_for(const ibv_srq& theirs, const ibv_recv_wr* /*kind*/) {
  return work_queues::find_shared(&theirs);
}

Request describe(const ibv_qp& pair, const ibv_send_wr& send) {
  Request request{.id = send.wr_id,
                  .is_signalled = is_signalled(work_queues::find(pair), send.send_flags)};
  if (send.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || send.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    request.operation = Operation::kAtomic;
    request.rkey = send.wr.atomic.rkey;
    request.remote_address = send.wr.atomic.remote_addr;
  } else if (send.opcode == IBV_WR_RDMA_READ || send.opcode <= IBV_WR_RDMA_WRITE_WITH_IMM) {
    request.operation = send.opcode == IBV_WR_RDMA_READ ? Operation::kRead : Operation::kWrite;
    request.rkey = send.wr.rdma.rkey;
    request.remote_address = send.wr.rdma.remote_addr;
  }
  return request;
}
Request describe(const ibv_qp& /*pair*/, const ibv_recv_wr& receive) {
  return {.id = receive.wr_id, .operation = Operation::kReceive};
}
Request describe(const ibv_srq& /*shared*/, const ibv_recv_wr& receive) {
  return {.id = receive.wr_id,
          .operation = Operation::kReceive,
          .is_still_held = work_queues::can_be_received};
}

// Inline data is copied during the post. The other two have no list, whatever its fields hold.
bool uses_its_list(const ibv_send_wr& send) {
  return (send.send_flags & IBV_SEND_INLINE) == 0 && send.opcode != IBV_WR_BIND_MW &&
         send.opcode != IBV_WR_LOCAL_INV;
}
bool uses_its_list(const ibv_recv_wr& /*receive*/) { return true; }

struct PostChain {
  template <class Work>
  int operator()(auto* original, auto* theirs, Work* chain, Work** refused) const {
    uint64_t first = 0;
    uint64_t last = 0;
    {
      Post post;
      WorkQueue* queue = queue_for(*theirs, chain);
      for (const Work* work = chain; work != nullptr; work = work->next) {
        Request request = describe(*theirs, *work);
        last = request.serial = sanitizer::next_serial();
        if (work == chain) first = last;
        const int pieces = uses_its_list(*work) ? std::max(work->num_sge, 0) : 0;
        add_pieces(post, queue, request, theirs->context,
                   {work->sg_list, static_cast<size_t>(pieces)});
      }
    }
    const int error = original(theirs, chain, refused);
    if (error == 0) return 0;
    // Not every provider names the refused request after each kind of failure.
    uint64_t from = first;
    const Work* work = chain;
    for (; work != nullptr && refused != nullptr && work != *refused; work = work->next) ++from;
    const sanitizer::Locked locked;
    if (WorkQueue* queue = queue_for(*theirs, chain)) {
      queue->end_between(work != nullptr ? from : first, last);
    }
    return error;
  }
};

// ---- The calls from ibv_wr_start to ibv_wr_complete, between which the provider locks the queue

struct StartBatch {
  void operator()(auto* original, ibv_qp_ex* theirs) const {
    original(theirs);
    const sanitizer::Locked locked;
    if (Pair* pair = work_queues::find(theirs->qp_base)) {
      pair->first_of_batch = sanitizer::next_serial();
      pair->latest = {};
    }
  }
};

// Each that is not a send starts with an rkey and a remote address.
template <Operation kOperation>
struct BeginRequest {
  void operator()(auto* original, ibv_qp_ex* theirs, auto... arguments) const {
    {
      Post post(Post::Buffers::kNone);
      if (Pair* pair = work_queues::find(theirs->qp_base)) {
        pair->latest = {.id = theirs->wr_id,
                        .operation = kOperation,
                        .is_signalled = is_signalled(pair, theirs->wr_flags),
                        .serial = sanitizer::next_serial()};
        if constexpr (kOperation != Operation::kSend) {
          pair->latest.rkey = std::get<0>(std::tuple(arguments...));
          pair->latest.remote_address = std::get<1>(std::tuple(arguments...));
        }
        add_pieces(post, &pair->sends, pair->latest, nullptr, {});
      }
    }
    original(theirs, arguments...);
  }
};

// The buffers of a vendor's own kind of request are checked, and not followed.
struct SetBuffers {
  static void add(const ibv_qp& theirs, std::span<const ibv_sge> pieces) {
    Post post;
    Pair* pair = work_queues::find(theirs);
    const Request request = pair != nullptr ? std::exchange(pair->latest, {}) : Request{};
    add_pieces(post, request.serial != 0 ? &pair->sends : nullptr, request, theirs.context, pieces);
  }
  void operator()(auto* original, ibv_qp_ex* theirs, uint32_t lkey, uint64_t address,
                  uint32_t length) const {
    const ibv_sge piece{address, length, lkey};
    add(theirs->qp_base, {&piece, 1});
    original(theirs, lkey, address, length);
  }
  void operator()(auto* original, ibv_qp_ex* theirs, size_t count, const ibv_sge* pieces) const {
    add(theirs->qp_base, {pieces, count});
    original(theirs, count, pieces);
  }
};

// Once the provider has let go of the queue, another thread may begin a batch.
struct EndBatch {
  static std::pair<uint64_t, uint64_t> serials_of(const ibv_qp& theirs) {
    const sanitizer::Locked locked;
    const Pair* pair = work_queues::find(theirs);
    return {pair != nullptr ? pair->first_of_batch : 0, sanitizer::next_serial()};
  }
  static void undo(const ibv_qp& theirs, std::pair<uint64_t, uint64_t> serials) {
    const sanitizer::Locked locked;
    if (Pair* pair = work_queues::find(theirs)) {
      pair->sends.end_between(serials.first, serials.second);
    }
  }
  int operator()(int (*complete)(ibv_qp_ex*), ibv_qp_ex* theirs) const {
    const auto serials = serials_of(theirs->qp_base);
    const int error = complete(theirs);
    if (error != 0) undo(theirs->qp_base, serials);
    return error;
  }
  void operator()(void (*abort)(ibv_qp_ex*), ibv_qp_ex* theirs) const {
    undo(theirs->qp_base, serials_of(theirs->qp_base));
    abort(theirs);
  }
};

// ---- Polls

struct Poll {
  int operator()(auto* original, ibv_cq* queue, int room, ibv_wc* completions) const {
    const int count = original(queue, room, completions);
    if (count == 0) failures::note_empty(*queue);
    if (count <= 0) return count;
    const std::span<const ibv_wc> polled(completions, static_cast<size_t>(count));
    failures::note_completions(*queue, polled);
    if (trace::active()) work_queues::complete(*queue->context, polled);
    return count;
  }
};

struct PollOne {
  int operator()(auto* original, ibv_cq_ex* queue, auto... attributes) const {
    const int error = original(queue, attributes...);
    if (error != 0) return error;
    ibv_wc completion{};
    completion.wr_id = queue->wr_id;
    completion.status = queue->status;
    completion.qp_num = ibv_wc_read_qp_num(queue);
    if (queue->status == IBV_WC_SUCCESS) completion.opcode = ibv_wc_read_opcode(queue);
    work_queues::complete(*queue->context, {&completion, 1});
    return 0;
  }
};

}  // namespace

// Without the checks, only sends are followed, for the sake of remote access errors.
void follow_posts_of(ibv_context& device) {
  divert_through<PostChain>(device.ops.post_send);
  follow_polls_of(device);
  if (!settings().check_keys) return;
  divert_through<PostChain>(device.ops.post_recv);
  divert_through<PostChain>(device.ops.post_srq_recv);
}

void follow_posts_of(ibv_qp_ex& pair) {
  divert_through<StartBatch>(pair.wr_start);
  divert_through<BeginRequest<Operation::kSend>>(pair.wr_send);
  divert_through<BeginRequest<Operation::kSend>>(pair.wr_send_imm);
  divert_through<BeginRequest<Operation::kSend>>(pair.wr_send_inv);
  divert_through<BeginRequest<Operation::kSend>>(pair.wr_send_tso);
  divert_through<BeginRequest<Operation::kWrite>>(pair.wr_rdma_write);
  divert_through<BeginRequest<Operation::kWrite>>(pair.wr_rdma_write_imm);
  divert_through<BeginRequest<Operation::kRead>>(pair.wr_rdma_read);
  divert_through<BeginRequest<Operation::kAtomic>>(pair.wr_atomic_cmp_swp);
  divert_through<BeginRequest<Operation::kAtomic>>(pair.wr_atomic_fetch_add);
  divert_through<SetBuffers>(pair.wr_set_sge);
  divert_through<SetBuffers>(pair.wr_set_sge_list);
  divert_through<EndBatch>(pair.wr_complete);
  divert_through<EndBatch>(pair.wr_abort);
}

void follow_polls_of(ibv_context& device) { divert_through<Poll>(device.ops.poll_cq); }

void follow_polls_of(ibv_cq_ex& completions) {
  divert_through<PollOne>(completions.start_poll);
  divert_through<PollOne>(completions.next_poll);
}

}  // namespace pinwatch::preload
