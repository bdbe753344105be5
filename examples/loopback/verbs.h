#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string_view>
#include <vector>

#include "examples/loopback/loopback.h"

namespace loopback {

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

// Brings a reliable queue pair up, towards another on the same port.
void connect(ibv_qp* pair, uint32_t peer);

// Two reliable queue pairs on one port, connected to each other. An access error breaks both.
class Link {
 public:
  struct End {
    Owned<ibv_cq> completions{nullptr, nullptr};
    Owned<ibv_qp> pair{nullptr, nullptr};

    // Posts one signalled request, and waits for the next completion.
    ibv_wc_status run(ibv_send_wr request) const;
    ibv_wc_status write(ibv_sge source, const void* target, uint32_t rkey) const;
  };

  // `extended` is a mask of the operations that are to be posted by the ibv_wr_* calls.
  explicit Link(ibv_pd* domain, uint32_t depth = 1, uint64_t extended = 0);

  End near;
  End far;
};

// RDMA writes over such links.
class Verbs final : public Device {
 public:
  // Null if no device has an active first port.
  static std::unique_ptr<Verbs> open();
  static std::vector<std::unique_ptr<Verbs>> open_several(size_t most);

  explicit Verbs(Owned<ibv_context> context);

  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] bool has_odp() const;

  [[nodiscard]] std::string name() const override;
  uint32_t pin(void* address, size_t length) override;
  std::string send(const void* address, size_t length, uint32_t key) override;

  // What a peer does with a key that it was given.
  ibv_wc_status write_as_peer(const void* target, uint32_t rkey, std::string_view bytes) const;

  Owned<ibv_mr> register_buffer(void* address, size_t length, unsigned access) const;

 private:
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  std::vector<Owned<ibv_mr>> pinned_;
};

}  // namespace loopback
