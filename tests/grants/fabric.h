// A device with one connection to a peer, real or simulated, so that a test can run on both.
#pragma once

#include <infiniband/verbs.h>
#include <pinwatch/grants.h>

#include <memory>
#include <string_view>

namespace pinwatch::test {

class Fabric {
 public:
  Fabric() = default;
  virtual ~Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;

  virtual int open_cache(const pinwatch_cache_options& options, pinwatch_cache** cache) = 0;
  virtual const pinwatch_window_backend* window_backend() = 0;
  virtual bool has_odp() = 0;

  // Our end.
  virtual ibv_qp* pair() = 0;
  virtual int post(ibv_send_wr* first, ibv_send_wr** refused) = 0;
  virtual bool poll(ibv_wc& completion) = 0;
  virtual void break_pair() = 0;

  // The peer's. After an error the connection is dead, until reconnect().
  virtual ibv_wc_status peer_writes(const void* target, uint32_t rkey, std::string_view bytes) = 0;
  virtual void peer_sends_invalidate(uint32_t rkey) = 0;
  // What a READ of ours would fetch `bytes` from.
  virtual void peer_offers(std::string_view bytes, ibv_send_wr& read) = 0;
  virtual void reconnect() = 0;

  // As the device or the kernel counts them.
  virtual size_t pinned_bytes() = 0;
  virtual size_t registrations() = 0;
};

// Null if there is no device.
std::unique_ptr<Fabric> soft_roce();

}  // namespace pinwatch::test
