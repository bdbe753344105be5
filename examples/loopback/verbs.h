#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string_view>
#include <vector>

#include "examples/loopback/loopback.h"

namespace loopback {

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

// RDMA writes between two reliable queue pairs on one port.
class Verbs final : public Device {
 public:
  // Null if no device has an active first port.
  static std::unique_ptr<Verbs> open();

  explicit Verbs(Owned<ibv_context> context);

  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] bool has_odp() const;

  [[nodiscard]] std::string name() const override;
  uint32_t pin(void* address, size_t length) override;
  std::string send(const void* address, size_t length, uint32_t key) override;

  // What a peer does with a key that it was given.
  ibv_wc_status write_as_peer(const void* target, uint32_t rkey, std::string_view bytes);

 private:
  Owned<ibv_mr> register_buffer(void* address, size_t length, unsigned access) const;
  ibv_wc_status write(ibv_sge source, const void* target, uint32_t rkey);
  void connect(ibv_qp* pair, uint32_t peer) const;

  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  std::vector<Owned<ibv_mr>> pinned_;
};

}  // namespace loopback
