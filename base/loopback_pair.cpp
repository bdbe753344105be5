#include "base/loopback_pair.h"

#include <netinet/in.h>

#include <bit>

#include "base/libibverbs.h"
#include "base/linux/sys.h"

// The header's macro would link us to the library.
#undef ibv_query_port

namespace pinwatch::libibverbs {
namespace {

constinit auto create_cq = PINWATCH_LAZY(kLibrary, ibv_create_cq);
constinit auto destroy_cq = PINWATCH_LAZY(kLibrary, ibv_destroy_cq);
constinit auto create_qp = PINWATCH_LAZY(kLibrary, ibv_create_qp);
constinit auto destroy_qp = PINWATCH_LAZY(kLibrary, ibv_destroy_qp);
constinit auto modify_qp = PINWATCH_LAZY(kLibrary, ibv_modify_qp);
constinit auto query_gid = PINWATCH_LAZY(kLibrary, ibv_query_gid);
constinit LazyFunction<int(ibv_context*, uint8_t, ibv_port_attr*)> query_port{kLibrary,
                                                                              "ibv_query_port"};

// On RoCE the first address is link-local, and need not be routable. An IPv4 one is.
ibv_global_route route_to_self(ibv_context* device, uint8_t port, int addresses) {
  ibv_global_route route{};
  route.hop_limit = 1;
  query_gid.get()(device, port, 0, &route.dgid);
  for (int index = 0; index < std::min(addresses, 256); ++index) {
    ibv_gid gid{};
    if (query_gid.get()(device, port, index, &gid) != 0) continue;
    if (const auto address = std::bit_cast<in6_addr>(gid); IN6_IS_ADDR_V4MAPPED(&address)) {
      route.dgid = gid;
      route.sgid_index = static_cast<uint8_t>(index);
      break;
    }
  }
  return route;
}

bool connect_to_itself(ibv_qp& pair, unsigned remote_rights) {
  const uint8_t ports = attributes_of(pair.context).orig_attr.phys_port_cnt;
  ibv_port_attr port{};
  uint8_t number = 0;
  while (port.state != IBV_PORT_ACTIVE) {
    if (number == ports || query_port.get()(pair.context, ++number, &port) != 0) return false;
  }
  ibv_qp_attr settings{};
  settings.port_num = settings.ah_attr.port_num = number;
  settings.qp_access_flags = remote_rights;
  settings.max_rd_atomic = settings.max_dest_rd_atomic = 1;
  settings.path_mtu = port.active_mtu;
  settings.dest_qp_num = pair.qp_num;
  settings.ah_attr.dlid = port.lid;
  if (port.link_layer == IBV_LINK_LAYER_ETHERNET || (port.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    settings.ah_attr.is_global = 1;
    settings.ah_attr.grh = route_to_self(pair.context, number, port.gid_tbl_len);
  }
  settings.min_rnr_timer = 12;
  settings.timeout = 15;  // 134 ms
  settings.retry_cnt = settings.rnr_retry = 7;
  const auto move_to = [&](ibv_qp_state state, int fields) {
    settings.qp_state = state;
    return modify_qp.get()(&pair, &settings, IBV_QP_STATE | fields) == 0;
  };
  return move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) &&
         move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) &&
         move_to(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                  IBV_QP_MAX_QP_RD_ATOMIC);
}

}  // namespace

LoopbackPair::LoopbackPair(ibv_pd* domain, unsigned remote_rights) {
  const auto exist = [](auto&... functions) { return ((functions.get() != nullptr) && ...); };
  if (!exist(create_cq, destroy_cq, create_qp, destroy_qp, modify_qp, query_qp, query_gid,
             query_port)) {
    return;
  }
  completions_ = {create_cq.get()(domain->context, 1, nullptr, nullptr, 0), destroy_cq.get()};
  if (completions_ == nullptr) return;
  ibv_qp_init_attr shape{};
  shape.qp_context = pointer_to(kMark);
  shape.send_cq = shape.recv_cq = completions_.get();
  shape.cap.max_send_wr = shape.cap.max_recv_wr = shape.cap.max_send_sge = shape.cap.max_recv_sge =
      1;
  shape.qp_type = IBV_QPT_RC;
  pair_ = {create_qp.get()(domain, &shape), destroy_qp.get()};
  if (pair_ != nullptr && !connect_to_itself(*pair_, remote_rights)) pair_.reset();
}

bool LoopbackPair::post(ibv_send_wr request) {
  request.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(pair_.get(), &request, &refused) == 0;
}

// A card answers within microseconds, and a yield could give the core to another rank for far
// longer.
bool LoopbackPair::succeeds() {
  ibv_wc completion{};
  completion.status = IBV_WC_GENERAL_ERR;
  const auto has_completed = [&] { return ibv_poll_cq(completions_.get(), 1, &completion) != 0; };
  for (const sys::Nanos start = sys::now(); sys::now() - start < 10 * sys::kMicrosecond;) {
    if (has_completed()) return completion.status == IBV_WC_SUCCESS;
  }
  return sys::poll_until(2 * sys::kSecond, has_completed) && completion.status == IBV_WC_SUCCESS;
}

bool LoopbackPair::has_failed() { return is_in_error(*pair_); }

bool LoopbackPair::bind(ibv_mw& window, ibv_mr& region, Range bytes, unsigned rights) {
  ibv_mw_bind request{0, IBV_SEND_SIGNALED, {&region, bytes.start, bytes.size(), rights}};
  return ibv_bind_mw(pair_.get(), &window, &request) == 0 && succeeds();
}

}  // namespace pinwatch::libibverbs
