#include "adapters/preload/posts.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <utility>

#include "adapters/preload/registrations.h"
#include "base/saved_errno.h"
#include "base/threads.h"
#include "notifier/notifier.h"

namespace pinwatch::preload {
namespace {

// Puts a call of `Check` in front of a provider's function. Each function gets a detour of its own,
// so nothing is kept for a device or a queue pair, and nothing has to be told when they go.
template <auto Check, class Result, class... Arguments>
class Detours {
 public:
  using Function = Result(Arguments...);

  static void divert(Function*& place) {
    static constexpr std::array kDetours = all(std::make_index_sequence<kFunctions>{});
    const std::atomic_ref entry(place);
    Function* const original = entry.load();
    if (original == nullptr || std::ranges::count(kDetours, original) != 0) return;
    for (size_t index = 0; index < kFunctions; ++index) {
      Function* known = nullptr;
      if (originals[index].compare_exchange_strong(known, original) || known == original) {
        return entry.store(kDetours[index]);
      }
    }
  }

 private:
  // A provider has one for each kind of queue pair at most.
  static constexpr size_t kFunctions = 32;
  static constinit inline std::array<std::atomic<Function*>, kFunctions> originals{};

  [[gnu::noinline]] static Result check_and_call(Arguments... arguments, size_t index) {
    {
      const NoCancellation no_cancellation;
      const SavedErrno saved;
      notifier::settle();
      Check(arguments...);
    }
    return originals[index].load()(arguments...);  // pairs with the exchange in divert()
  }

  template <size_t... Index>
  static constexpr std::array<Function*, kFunctions> all(std::index_sequence<Index...> /*each*/) {
    return {[](Arguments... arguments) { return check_and_call(arguments..., Index); }...};
  }
};

template <auto Check, class Result, class... Arguments>
void divert(Result (*&place)(Arguments...)) {
  Detours<Check, Result, Arguments...>::divert(place);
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
