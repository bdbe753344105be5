#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string_view>
#include <vector>

#include "examples/loopback/link.h"
#include "examples/loopback/loopback.h"

namespace loopback {

// RDMA writes over such links.
class Verbs final : public Device {
 public:
  // Null if no device has an active first port.
  static std::unique_ptr<Verbs> open();
  static std::vector<std::unique_ptr<Verbs>> open_several(size_t most);

  explicit Verbs(Owned<ibv_context> context, uint8_t port = kFirstPort,
                 std::chrono::seconds patience = kPatience);

  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] bool is_active() const;
  [[nodiscard]] bool has_odp() const;
  [[nodiscard]] Link new_link(uint32_t depth = 1) const;

  [[nodiscard]] std::string name() const override;
  uint32_t pin(void* address, size_t length) override;
  void unpin(uint32_t key) override;
  std::string send(const void* address, size_t length, uint32_t key) override;

  // What a peer does with a key that it was given.
  ibv_wc_status write_as_peer(const void* target, uint32_t rkey, std::string_view bytes) const;

  Owned<ibv_mr> register_buffer(void* address, size_t length, unsigned access) const;

 private:
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  uint8_t port_;
  std::chrono::seconds patience_;
  std::vector<Owned<ibv_mr>> pinned_;
};

}  // namespace loopback
