#include "adapters/preload/posts.h"

#include <array>
#include <atomic>
#include <cerrno>
#include <span>

#include "adapters/preload/registrations.h"
#include "base/saved_errno.h"
#include "base/threads.h"
#include "notifier/notifier.h"

namespace pinwatch::preload {
namespace {

struct Provider {
  std::atomic<const ibv_context*> device;  // stored last
  decltype(ibv_context_ops::post_send) post_send;
  decltype(ibv_context_ops::post_recv) post_recv;
  decltype(ibv_context_ops::post_srq_recv) post_srq_recv;
};
constinit std::array<Provider, 256> providers{};

Provider* provider_of(const ibv_context* device) {
  auto* found = std::find_if(providers.begin(), providers.end(), [&](const Provider& provider) {
    return provider.device.load() == device;
  });
  return found != providers.end() ? found : nullptr;
}

bool reads_by_key(const ibv_send_wr& request) {
  return (request.send_flags & IBV_SEND_INLINE) == 0;
}
bool reads_by_key(const ibv_recv_wr& /*request*/) { return true; }

template <auto Provider::*Original, class Queue, class Request>
int check_and_post(Queue* queue, Request* first, Request** refused) {
  {
    const NoCancellation no_cancellation;
    const SavedErrno saved;
    notifier::settle();
    for (const Request* request = first; request != nullptr; request = request->next) {
      if (!reads_by_key(*request) || request->num_sge <= 0) continue;
      for (const ibv_sge& piece :
           std::span(request->sg_list, static_cast<size_t>(request->num_sge))) {
        check_use(queue->pd, piece);
      }
    }
  }
  const Provider* provider = provider_of(queue->context);
  if (provider == nullptr) {  // a context that the program made by copying another
    *refused = first;
    return EINVAL;
  }
  return (provider->*Original)(queue, first, refused);
}

}  // namespace

// A device that was closed leaves its entry to the next one at its address.
void check_posts_of(ibv_context& device) {
  ibv_context_ops& calls = device.ops;
  const auto send = check_and_post<&Provider::post_send, ibv_qp, ibv_send_wr>;
  if (calls.post_send == send) return;
  Provider* provider = provider_of(&device);
  if (provider == nullptr && (provider = provider_of(nullptr)) == nullptr) return;
  provider->post_send = calls.post_send;
  provider->post_recv = calls.post_recv;
  provider->post_srq_recv = calls.post_srq_recv;
  provider->device.store(&device);
  calls.post_send = send;
  calls.post_recv = check_and_post<&Provider::post_recv, ibv_qp, ibv_recv_wr>;
  calls.post_srq_recv = check_and_post<&Provider::post_srq_recv, ibv_srq, ibv_recv_wr>;
}

}  // namespace pinwatch::preload
