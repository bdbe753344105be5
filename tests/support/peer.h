// A peer on the same device, real or simulated, that uses the remote keys which it is given.
#pragma once

#include <infiniband/verbs.h>

#include <cstring>
#include <string>

#include "examples/loopback/link.h"
#include "tests/support/memory.h"

namespace pinwatch::test {

// Each call has a connection of its own, since a refused access breaks that.
class Peer {
 public:
  static constexpr size_t kMostBytes = kMiB;

  explicit Peer(ibv_pd* domain)
      : domain_(domain),
        region_(ibv_reg_mr(domain, own_.at(), own_.bytes(), unsigned{IBV_ACCESS_LOCAL_WRITE}),
                ibv_dereg_mr) {
    must(region_ != nullptr, "ibv_reg_mr");
  }

  ibv_wc_status write(const void* target, uint32_t rkey, std::string_view bytes) {
    bytes.copy(own_.at(), kMostBytes);
    return run(IBV_WR_RDMA_WRITE, target, rkey, bytes.size());
  }

  // Empty if the access is refused.
  std::string read(const void* source, uint32_t rkey, size_t length) {
    return run(IBV_WR_RDMA_READ, source, rkey, length) == IBV_WC_SUCCESS
               ? std::string(own_.at(), length)
               : "";
  }

  ibv_wc_status add_one(const void* counter, uint32_t rkey) {
    return run(IBV_WR_ATOMIC_FETCH_AND_ADD, counter, rkey, sizeof(uint64_t));
  }

 private:
  ibv_wc_status run(ibv_wr_opcode opcode, const void* remote, uint32_t rkey, size_t length) {
    ibv_sge piece{own_.range().start, static_cast<uint32_t>(length), region_->lkey};
    ibv_send_wr request{};
    request.sg_list = &piece;
    request.num_sge = 1;
    request.opcode = opcode;
    request.wr.rdma = {address_of(remote), rkey};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) request.wr.atomic = {address_of(remote), 1, 0, rkey};
    return loopback::Link(domain_).far.run(request);
  }

  Pages own_{kMostBytes / kPage};
  ibv_pd* domain_;
  loopback::Owned<ibv_mr> region_;
};

}  // namespace pinwatch::test
