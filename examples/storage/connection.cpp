#include "examples/storage/connection.h"

#include <poll.h>

#include <system_error>
#include <thread>

namespace storage {
namespace {

// The pool's longest chain by default, and one request of ours.
constexpr uint32_t kSendDepth = 64 + 1;

void check_cm(int result, const char* what) { check(result == 0 ? 0 : -errno, what); }

}  // namespace

int check(int result, const char* what) {
  if (result < 0) throw std::system_error(-result, std::generic_category(), what);
  return result;
}

Endpoint make_endpoint(const char* host, const char* port, bool listens) {
  rdma_addrinfo hints{};
  hints.ai_port_space = RDMA_PS_TCP;
  hints.ai_flags = listens ? RAI_PASSIVE : 0;
  rdma_addrinfo* address = nullptr;
  if (rdma_getaddrinfo(host, port, &hints, &address) != 0) check(-ENXIO, "resolving the address");
  ibv_qp_init_attr shape{};
  shape.cap = {kSendDepth, 1, 1, 1, 0};
  rdma_cm_id* id = nullptr;
  const int error = rdma_create_ep(&id, address, nullptr, &shape) == 0 ? 0 : -errno;
  rdma_freeaddrinfo(address);
  check(error, "rdma_create_ep");
  if (listens) check_cm(rdma_listen(id, 8), "rdma_listen");
  return {id, rdma_destroy_ep};
}

Connection::Connection(Endpoint endpoint) : endpoint_(std::move(endpoint)) {
  pinwatch_cache* cache = nullptr;
  check(pinwatch_cache_open_verbs(id()->pd, nullptr, &cache), "opening the cache");
  cache_.reset(cache);
  pinwatch_pool* pool = nullptr;
  check(pinwatch_pool_open(cache, nullptr, &pool), "opening the pool");
  pool_.reset(pool);
  check(pinwatch_acquire(cache, mailbox_.get(), sizeof(Mailbox), PINWATCH_LOCAL_WRITE,
                         &mailbox_lease_),
        "registering the mailbox");
  expect_a_message();
}

Connection::~Connection() {
  rdma_disconnect(id());
  pinwatch_forget_qp(pool(), id()->qp);
  pinwatch_release(&mailbox_lease_);
}

void Connection::expect_a_message() {
  ibv_sge piece{reinterpret_cast<uintptr_t>(&mailbox_->in), sizeof(Message),
                mailbox_lease_.region->lkey};
  ibv_recv_wr request{0, nullptr, &piece, 1};
  ibv_recv_wr* refused = nullptr;
  check(-ibv_post_recv(id()->qp, &request, &refused), "ibv_post_recv");
}

void Connection::run(ibv_send_wr request, const pinwatch_chain& before) const {
  request.send_flags = IBV_SEND_SIGNALED;
  if (before.last != nullptr) before.last->next = &request;
  ibv_send_wr* refused = nullptr;
  if (const int error =
          ibv_post_send(id()->qp, before.first != nullptr ? before.first : &request, &refused)) {
    pinwatch_refused(pool(), refused);
    check(-error, "ibv_post_send");
  }
  // The pool's completions come first, and it says which are ours.
  ibv_wc completion{};
  while (ibv_poll_cq(id()->send_cq, 1, &completion) != 1 ||
         pinwatch_completed(pool(), &completion) != 0) {
    std::this_thread::yield();
  }
  if (completion.status != IBV_WC_SUCCESS) check(-EIO, ibv_wc_status_str(completion.status));
}

void Connection::send(const Message& message, const pinwatch_chain& before, uint32_t invalidate) {
  mailbox_->out = message;
  ibv_sge piece{reinterpret_cast<uintptr_t>(&mailbox_->out), sizeof(Message),
                mailbox_lease_.region->lkey};
  ibv_send_wr request{};
  request.sg_list = &piece;
  request.num_sge = 1;
  request.opcode = invalidate != 0 ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND;
  request.invalidate_rkey = invalidate;
  run(request, before);
}

std::optional<Message> Connection::receive() {
  ibv_wc completion{};
  while (ibv_poll_cq(id()->recv_cq, 1, &completion) != 1) {
    // Once connected, the only event that can come is the end.
    pollfd events{id()->channel->fd, POLLIN, 0};
    if (poll(&events, 1, 1) == 1) return std::nullopt;
  }
  pinwatch_completed(pool(), &completion);  // it may carry an invalidation
  if (completion.status != IBV_WC_SUCCESS || completion.byte_len != sizeof(Message)) {
    return std::nullopt;
  }
  const Message message = mailbox_->in;
  expect_a_message();
  return message;
}

}  // namespace storage
