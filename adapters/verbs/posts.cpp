#include "adapters/verbs/queues.h"

#include <span>

#include "adapters/verbs/detours.h"
#include "adapters/verbs/registrations.h"
#include "base/scoped.h"
#include "notifier/notifier.h"

namespace pinwatch::preload {
namespace {

template <auto Check>
struct CheckFirst {
  auto operator()(auto* original, auto... arguments) const {
    {
      const NoCancellation no_cancellation;
      const SavedErrno saved;
      notifier::wait_for_events();
      Check(arguments...);
    }
    return original(arguments...);
  }
};

// A provider has one function for each kind of queue pair at most.
template <auto Check>
void divert(auto*& place) {
  divert_through<CheckFirst<Check>, 32>(place);
}

bool reads_by_key(const ibv_send_wr& request) {
  return (request.send_flags & IBV_SEND_INLINE) == 0;
}
bool reads_by_key(const ibv_recv_wr& /*request*/) { return true; }

void check_pieces(const ibv_pd* domain, const ibv_sge* pieces, size_t count) {
  for (const ibv_sge& piece : std::span(pieces, count)) check_use(domain, piece);
}

template <class Queue, class Request>
void check_chain(Queue* queue, const Request* first, Request** /*refused*/) {
  for (const Request* request = first; request != nullptr; request = request->next) {
    if (!reads_by_key(*request) || request->num_sge <= 0) continue;
    check_pieces(queue->pd, request->sg_list, static_cast<size_t>(request->num_sge));
  }
}

void check_sge(const ibv_qp_ex* queue, uint32_t lkey, uint64_t address, uint32_t length) {
  check_use(queue->qp_base.pd, {address, length, lkey});
}

void check_sge_list(const ibv_qp_ex* queue, size_t count, const ibv_sge* pieces) {
  check_pieces(queue->qp_base.pd, pieces, count);
}

}  // namespace

void check_posts_of(ibv_context& device) {
  divert<check_chain<ibv_qp, ibv_send_wr>>(device.ops.post_send);
  divert<check_chain<ibv_qp, ibv_recv_wr>>(device.ops.post_recv);
  divert<check_chain<ibv_srq, ibv_recv_wr>>(device.ops.post_srq_recv);
}

void check_posts_of(ibv_qp_ex& queue) {
  divert<check_sge>(queue.wr_set_sge);
  divert<check_sge_list>(queue.wr_set_sge_list);
}

}  // namespace pinwatch::preload
