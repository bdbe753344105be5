#pragma once

#include <pinwatch/grants.h>
#include <rdma/rdma_cma.h>

#include <memory>
#include <optional>

#include "examples/storage/protocol.h"

namespace storage {

// Throws std::system_error for a negative errno value.
int check(int result, const char* what);

using Endpoint = std::unique_ptr<rdma_cm_id, void (*)(rdma_cm_id*)>;

Endpoint make_endpoint(const char* host, const char* port, bool listens);

// An endpoint with its cache and its pool of grants. It expects a message from the start.
class Connection {
 public:
  explicit Connection(Endpoint endpoint);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  [[nodiscard]] rdma_cm_id* id() const { return endpoint_.get(); }
  [[nodiscard]] pinwatch_cache* cache() const { return cache_.get(); }
  [[nodiscard]] pinwatch_pool* pool() const { return pool_.get(); }

  // Posts the chain and then the request, and waits for that.
  void run(ibv_send_wr request, const pinwatch_chain& before = {}) const;

  // With `invalidate` it takes that key of the peer's back.
  void send(const Message& message, const pinwatch_chain& before = {}, uint32_t invalidate = 0);

  // Nothing once the peer has hung up.
  std::optional<Message> receive();

 private:
  void expect_a_message();

  struct Mailbox {
    Message in;
    Message out;
  };

  Endpoint endpoint_;
  std::unique_ptr<Mailbox> mailbox_ = std::make_unique<Mailbox>();
  std::unique_ptr<pinwatch_cache, int (*)(pinwatch_cache*)> cache_{nullptr, pinwatch_cache_close};
  std::unique_ptr<pinwatch_pool, int (*)(pinwatch_pool*)> pool_{nullptr, pinwatch_pool_close};
  pinwatch_lease mailbox_lease_{};
};

}  // namespace storage
