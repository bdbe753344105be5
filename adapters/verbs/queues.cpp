#include "adapters/verbs/queues.h"

#include <rdma/rdma_user_ioctl_cmds.h>

#include <pinwatch/pinwatch.h>

#include "adapters/detours.h"
#include "adapters/preload.h"
#include "adapters/verbs/copies.h"
#include "adapters/verbs/failures.h"
#include "adapters/verbs/posts.h"
#include "adapters/verbs/work_queues.h"
#include "base/loopback_pair.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

constexpr uint64_t kOtherTransport = uint64_t{1} << 63;
constinit std::atomic<uint64_t> transports{PINWATCH_TRANSPORT_RC};

uint64_t transport_of(ibv_qp_type type) {
  if (type == IBV_QPT_RC) return PINWATCH_TRANSPORT_RC;
  if (type == IBV_QPT_UC) return PINWATCH_TRANSPORT_UC;
  if (type == IBV_QPT_UD) return PINWATCH_TRANSPORT_UD;
  const bool is_xrc = type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV;
  return is_xrc ? uint64_t{PINWATCH_TRANSPORT_XRC} : kOtherTransport;
}

bool is_of_a_queue_pair(ibv_event_type type) {
  return (type >= IBV_EVENT_QP_FATAL && type <= IBV_EVENT_PATH_MIG_ERR) ||
         type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

struct MakeQueue {
  auto* operator()(auto* make, auto... arguments) const {
    return until_it_fits([&] { return make(arguments...); }, is_missing_for_lack_of_room);
  }
};

struct MakeQueuePair {
  ibv_qp* operator()(auto* make, auto* owner, auto* attributes) const {
    ibv_qp* made = MakeQueue{}(make, owner, attributes);
    if (made == nullptr) return nullptr;
    transports |= transport_of(attributes->qp_type) |
                  (attributes->srq != nullptr ? uint64_t{PINWATCH_TRANSPORT_SRQ} : 0);
    work_queues::add(made, attributes->cap, attributes->sq_sig_all != 0);
    return made;
  }
};

struct MakeSharedQueue {
  ibv_srq* operator()(auto* make, auto* owner, auto* attributes) const {
    ibv_srq* made = MakeQueue{}(make, owner, attributes);
    if (made != nullptr) work_queues::add_shared(made, made->context, attributes->attr);
    return made;
  }
};

// To be followed, each completion must name its queue pair. A device may not offer that.
struct MakeExtendedCompletionQueue {
  ibv_cq_ex* operator()(auto* make, ibv_context* device, ibv_cq_init_attr_ex* attributes) const {
    if (trace::active()) {
      const int previous_error = errno;
      const uint64_t asked =
          std::exchange(attributes->wc_flags, attributes->wc_flags | IBV_WC_EX_WITH_QP_NUM);
      ibv_cq_ex* made = MakeQueue{}(make, device, attributes);
      attributes->wc_flags = asked;
      if (made != nullptr && made->read_qp_num != nullptr) {
        follow_polls_of(*made);
        work_queues::add_shared(made, device);
      }
      if (made != nullptr) return made;
      errno = previous_error;
    }
    return MakeQueue{}(make, device, attributes);
  }
};

// A vendor's own verbs, such as mlx5dv_create_qp, reach no interposer. But they come to the hook of
// ioctl, where a cache can still make room for them. So does a libibverbs that bypasses the
// preload.
[[gnu::noinline]] long on_verb(hooks::Call call) {
  if (trace::active()) ++trace::ring().verbs_commands;
  return until_it_fits(call, [](long result) { return is_lack_of_room(-result); });
}

// A thread may be cancelled in any other ioctl, so this frame must have no destructor.
[[gnu::constructor]] void load() {
  hooks::extensions.ioctl = [](const hooks::SystemCall& hooked, hooks::Call call) {
    const bool is_verb = static_cast<uint32_t>(hooked.arguments[1]) == uint32_t{RDMA_VERBS_IOCTL};
    return is_verb ? on_verb(call) : call();
  };
}

}  // namespace

// GCC 16 takes the header's test for an extended context as an access near address zero.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Warray-bounds"
void follow_queues_of(ibv_context& device) {
  if (trace::active()) follow_posts_of(device);
  // Of these four entries, that of create_wq is the newest. A table that has it has the others.
  verbs_context* const table = verbs_get_ctx(&device);
  if (table == nullptr || table->sz < sizeof(*table) - offsetof(verbs_context, create_wq)) return;
  divert_through<MakeExtendedCompletionQueue>(table->create_cq_ex);
  divert_through<MakeSharedQueue>(table->create_srq_ex);
  divert_through<MakeQueue>(table->create_wq);
  divert_through<MakeQueuePair>(table->create_qp_ex);
}
#pragma GCC diagnostic pop

std::optional<uint64_t> transports_in_use() {
  const uint64_t seen = transports.load();
  return (seen & kOtherTransport) == 0 ? std::optional(seen) : std::nullopt;
}

extern "C" {

PINWATCH_EXPORT ibv_context* ibv_open_device(ibv_device* device) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_open_device, nullptr)) return theirs(device);
  ibv_context* context = PINWATCH_NEXT_VERB(ibv_open_device)(device);
  if (context != nullptr) follow_queues_of(*context);
  return context;
}

PINWATCH_EXPORT ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context,
                                      ibv_comp_channel* channel, int comp_vector) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_create_cq, context)) {
    return theirs(context, cqe, cq_context, channel, comp_vector);
  }
  if (trace::active()) follow_queues_of(*context);  // a vendor's own call may have opened it
  ibv_cq* made = MakeQueue{}(PINWATCH_NEXT_VERB(ibv_create_cq), context, cqe, cq_context, channel,
                             comp_vector);
  if (made != nullptr) work_queues::add_shared(made, context);
  return made;
}

PINWATCH_EXPORT int ibv_destroy_cq(ibv_cq* cq) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_destroy_cq, cq)) return theirs(cq);
  work_queues::forget_shared(cq);
  return PINWATCH_NEXT_VERB(ibv_destroy_cq)(cq);
}

// Providers give the error with either sign.
PINWATCH_EXPORT int ibv_resize_cq(ibv_cq* cq, int cqe) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_resize_cq, cq)) return theirs(cq, cqe);
  return until_it_fits([&] { return PINWATCH_NEXT_VERB(ibv_resize_cq)(cq, cqe); },
                       [](int error) { return error == ENOMEM || error == -ENOMEM; });
}

PINWATCH_EXPORT ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_create_srq, pd)) return theirs(pd, srq_init_attr);
  return MakeSharedQueue{}(PINWATCH_NEXT_VERB(ibv_create_srq), pd, srq_init_attr);
}

PINWATCH_EXPORT int ibv_destroy_srq(ibv_srq* srq) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_destroy_srq, srq)) return theirs(srq);
  work_queues::forget_shared(srq);
  return PINWATCH_NEXT_VERB(ibv_destroy_srq)(srq);
}

PINWATCH_EXPORT ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_create_qp, pd)) return theirs(pd, qp_init_attr);
  return MakeQueuePair{}(PINWATCH_NEXT_VERB(ibv_create_qp), pd, qp_init_attr);
}

PINWATCH_EXPORT int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_modify_qp, qp)) return theirs(qp, attr, attr_mask);
  const bool has_state = (attr_mask & IBV_QP_STATE) != 0;
  if (has_state && (attr->qp_state == IBV_QPS_ERR || attr->qp_state == IBV_QPS_RESET)) {
    failures::forget(*qp);
  }
  const int error = PINWATCH_NEXT_VERB(ibv_modify_qp)(qp, attr, attr_mask);
  if (error != 0 || !has_state) return error;
  work_queues::note_state(*qp, attr->qp_state);
  if (attr->qp_state == IBV_QPS_RTR) failures::note_connected(*qp);
  return 0;
}

PINWATCH_EXPORT int ibv_destroy_qp(ibv_qp* qp) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_destroy_qp, qp)) return theirs(qp);
  failures::forget(*qp);
  work_queues::forget(*qp);
  return PINWATCH_NEXT_VERB(ibv_destroy_qp)(qp);
}

// The program would not know the queue pair that binds our windows, so it gets none of its events.
PINWATCH_EXPORT int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_get_async_event, context)) return theirs(context, event);
  static constinit auto acknowledge = PINWATCH_LAZY(libibverbs::kLibrary, ibv_ack_async_event);
  while (true) {
    const int error = PINWATCH_NEXT_VERB(ibv_get_async_event)(context, event);
    if (error != 0 || !is_of_a_queue_pair(event->event_type)) return error;
    if (!libibverbs::LoopbackPair::is_one(*event->element.qp)) break;
    acknowledge.get()(event);
  }
  if (event->event_type == IBV_EVENT_QP_ACCESS_ERR) failures::note_access_error(*event->element.qp);
  return 0;
}

}  // extern "C"

}  // namespace pinwatch::preload
