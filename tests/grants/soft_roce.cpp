#include <optional>

#include "examples/loopback/verbs.h"
#include "tests/grants/fabric.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class SoftRoce final : public Fabric {
 public:
  explicit SoftRoce(std::unique_ptr<loopback::Verbs> device) : device_(std::move(device)) {}

  // It cannot be freed while it has a window or a region, so this finds every leak.
  ~SoftRoce() override {
    link_.reset();
    peers_region_.reset();
    EXPECT_EQ(ibv_dealloc_pd(domain_), 0) << "a window or a registration leaked";
  }

  int open_cache(const pinwatch_cache_options& options, pinwatch_cache** cache) override {
    return pinwatch_cache_open_verbs(domain_, &options, cache);
  }
  const pinwatch_window_backend* window_backend() override { return nullptr; }
  bool has_odp() override { return device_->has_odp(); }

  ibv_qp* pair() override { return link_->near.pair.get(); }
  int post(ibv_send_wr* first, ibv_send_wr** refused) override {
    return ibv_post_send(pair(), first, refused);
  }
  bool poll(ibv_wc& completion) override {
    return ibv_poll_cq(link_->near.completions.get(), 1, &completion) == 1;
  }
  void break_pair() override {
    ibv_qp_attr settings{};
    settings.qp_state = IBV_QPS_ERR;
    must(ibv_modify_qp(pair(), &settings, IBV_QP_STATE) == 0, "ibv_modify_qp");
  }

  ibv_wc_status peer_writes(const void* target, uint32_t rkey, std::string_view bytes) override {
    bytes.copy(peers_.at(), kPage);
    return link_->far.write(
        {peers_.range().start, static_cast<uint32_t>(bytes.size()), peers_region_->lkey}, target,
        rkey);
  }

  void peer_sends_invalidate(uint32_t rkey) override {
    ibv_recv_wr receive{};
    ibv_recv_wr* refused = nullptr;
    must(ibv_post_recv(pair(), &receive, &refused) == 0, "ibv_post_recv");
    ibv_send_wr send{};
    send.opcode = IBV_WR_SEND_WITH_INV;
    send.invalidate_rkey = rkey;
    EXPECT_EQ(link_->far.run(send), IBV_WC_SUCCESS);
  }

  void peer_offers(std::string_view bytes, ibv_send_wr& read) override {
    bytes.copy(peers_.at(), kPage);
    read.wr.rdma = {peers_.range().start, peers_region_->rkey};
  }

  void reconnect() override { link_.emplace(domain_, kDepth); }

  size_t pinned_bytes() override { return status_bytes("VmPin:") - pinned_at_first_; }

  // Soft-RoCE numbers its registrations, in the upper bytes of their keys.
  size_t registrations() override {
    return (register_peers()->lkey >> 8) - (peers_region_->lkey >> 8) - ++questions_;
  }

 private:
  static constexpr uint32_t kDepth = 256;

  loopback::Owned<ibv_mr> register_peers() {
    return {ibv_reg_mr(domain_, peers_.at(), kPage, int{IBV_ACCESS_REMOTE_READ}), ibv_dereg_mr};
  }

  std::unique_ptr<loopback::Verbs> device_;
  ibv_pd* domain_ = ibv_alloc_pd(device_->domain()->context);
  Pages peers_{1};
  loopback::Owned<ibv_mr> peers_region_ = (*peers_.at() = 0, register_peers());
  std::optional<loopback::Link> link_{std::in_place, domain_, kDepth};
  size_t pinned_at_first_ = status_bytes("VmPin:");
  size_t questions_ = 0;
};

}  // namespace

std::unique_ptr<Fabric> soft_roce() {
  std::unique_ptr<loopback::Verbs> device = loopback::Verbs::open();
  return device != nullptr ? std::make_unique<SoftRoce>(std::move(device)) : nullptr;
}

}  // namespace pinwatch::test
