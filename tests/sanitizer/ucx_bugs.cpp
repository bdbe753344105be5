// Frees buffers that UCX still holds, and others that it no longer does. A worker talks to itself.
// It is a plugin, so that a test can load it as Python loads a wheel.
#include <ucp/api/ucp.h>

#include <array>

#include "tests/sanitizer/common.h"

namespace {

ucp_worker_h worker = nullptr;
ucp_ep_h self = nullptr;
const ucp_request_param_t kPlain{};
std::array<char, kLarge> sink;

ucp_ep_h connect(ucp_worker_h to) {
  ucp_address_t* address = nullptr;
  size_t length = 0;
  need(ucp_worker_get_address(to, &address, &length) == UCS_OK);
  ucp_ep_params_t peer{};
  peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  peer.address = address;
  ucp_ep_h made = nullptr;
  need(ucp_ep_create(worker, &peer, &made) == UCS_OK);
  ucp_worker_release_address(to, address);
  return made;
}

ucp_context_h start() {
  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
  wanted.features = UCP_FEATURE_TAG | UCP_FEATURE_RMA;
  ucp_context_h context = nullptr;
  const ucp_worker_params_t usual{};
  need(ucp_init(&wanted, nullptr, &context) == UCS_OK);
  need(ucp_worker_create(context, &usual, &worker) == UCS_OK);
  self = connect(worker);
  return context;
}

void wait(void* request) {
  need(!UCS_PTR_IS_ERR(request));
  while (request != nullptr && ucp_request_check_status(request) == UCS_INPROGRESS) {
    ucp_worker_progress(worker);
  }
}

void finish(void* request) {
  wait(request);
  if (request != nullptr) ucp_request_free(request);
}

void cancel(void* request) {
  ucp_request_cancel(worker, request);
  finish(request);
}

void* receive(void* buffer, size_t count, const ucp_request_param_t& parameters = kPlain) {
  return ucp_tag_recv_nbx(worker, buffer, count, 1, ~ucp_tag_t{0}, &parameters);
}

void freed_too_early() {
  char* buffer = allocate(kLarge);
  void* request = receive(buffer, kLarge);
  free(buffer);  // error: freed while a UCX receive of 256 KiB
  cancel(request);

  buffer = allocate(kSmall);
  request = ucp_tag_send_sync_nbx(self, buffer, kSmall, 1, &kPlain);
  free(buffer);  // error: freed while a UCX send of 8 KiB
  finish(receive(sink.data(), sink.size()));
  finish(request);

  buffer = allocate(kSmall);
  request = ucp_tag_recv_nb(worker, buffer, kSmall / 8, ucp_dt_make_contig(8), 1, ~ucp_tag_t{0},
                            [](void*, ucs_status_t, ucp_tag_recv_info_t*) {});
  free(buffer);  // error: freed while a UCX receive of 8 KiB
  cancel(request);

  std::array<ucp_dt_iov_t, 2> pieces{{{allocate(16), 16}, {allocate(32), 32}}};
  ucp_request_param_t vector{};
  vector.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
  vector.datatype = UCP_DATATYPE_IOV;
  request = receive(pieces.data(), pieces.size(), vector);
  free(pieces[1].buffer);  // error: freed while a UCX receive of 32 B
  cancel(request);
  free(pieces[0].buffer);
}

void correct() {
  // Before the request is freed.
  char* buffer = allocate(kLarge);
  void* request = receive(buffer, kLarge);
  finish(ucp_tag_send_nbx(self, sink.data(), sink.size(), 1, &kPlain));
  wait(request);
  free(buffer);
  ucp_request_free(request);

  // In the callback.
  ucp_request_param_t freeing{};
  freeing.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  freeing.cb.recv = [](void*, ucs_status_t, const ucp_tag_recv_info_t*, void* own) { free(own); };
  freeing.user_data = allocate(kLarge);
  request = receive(freeing.user_data, kLarge, freeing);
  finish(ucp_tag_send_nbx(self, sink.data(), sink.size(), 1, &kPlain));
  finish(request);

  // After the request was cancelled.
  buffer = allocate(kSmall);
  cancel(receive(buffer, kSmall));
  free(buffer);
}

// These go over TCP to a second worker, and so cannot complete before that makes progress.
void put_and_get_without_requests(ucp_context_h context) {
  const ucp_worker_params_t usual{};
  ucp_worker_h other = nullptr;
  need(ucp_worker_create(context, &usual, &other) == UCS_OK);
  ucp_ep_h endpoint = connect(other);
  ucp_mem_map_params_t exposed{};
  exposed.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  exposed.address = sink.data();
  exposed.length = sink.size();
  ucp_mem_h memory = nullptr;
  void* packed = nullptr;
  size_t length = 0;
  ucp_rkey_h key = nullptr;
  need(ucp_mem_map(context, &exposed, &memory) == UCS_OK &&
       ucp_rkey_pack(context, memory, &packed, &length) == UCS_OK &&
       ucp_ep_rkey_unpack(endpoint, packed, &key) == UCS_OK);
  const auto remote = reinterpret_cast<uintptr_t>(sink.data());
  const auto complete = [&](void* flush) {
    while (flush != nullptr && ucp_request_check_status(flush) == UCS_INPROGRESS) {
      ucp_worker_progress(worker);
      ucp_worker_progress(other);
    }
    finish(flush);
  };

  char* buffer = allocate(kSmall);
  need(ucp_put_nbi(endpoint, buffer, kSmall, remote, key) == UCS_INPROGRESS);
  free(buffer);  // error: freed while a UCX write of 8 KiB
  complete(ucp_ep_flush_nbx(endpoint, &kPlain));

  for (const bool of_the_worker : {false, true}) {
    buffer = allocate(kSmall);
    need(ucp_get_nbi(endpoint, buffer, kSmall, remote, key) == UCS_INPROGRESS);
    complete(of_the_worker ? ucp_worker_flush_nbx(worker, &kPlain)
                           : ucp_ep_flush_nbx(endpoint, &kPlain));
    free(buffer);
  }

  buffer = map_pages(kSmall);
  need(ucp_get_nbi(endpoint, buffer, kSmall, remote, key) == UCS_INPROGRESS);
  complete(ucp_ep_flush_nbx(self, &kPlain));
  madvise(buffer, kSmall, MADV_DONTNEED);  // error: discarded while a UCX read of 8 KiB
  complete(ucp_ep_flush_nbx(endpoint, &kPlain));
  ucp_rkey_destroy(key);
  complete(ucp_ep_close_nbx(endpoint, &kPlain));
  ucp_mem_unmap(context, memory);
  ucp_worker_destroy(other);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void run() {
  ucp_context_h context = start();
  correct();
  freed_too_early();
  put_and_get_without_requests(context);
  char* buffer = allocate(kSmall);
  receive(buffer, kSmall);
  ucp_worker_destroy(worker);
  ucp_cleanup(context);
  free(buffer);
  std::puts("finished");
  std::fflush(stdout);
}
