#include "examples/loopback/link.h"

#include <netinet/in.h>

#include <chrono>
#include <cstring>
#include <thread>

namespace loopback {
namespace {

// On RoCE the first entry is link-local, which need not be routable. An IPv4 one is. A container
// sees the entries of other network namespaces as empty.
ibv_global_route route_to_self(ibv_context* context, uint8_t port, int entries) {
  ibv_global_route route{};
  route.hop_limit = 1;
  bool has_one = false;
  for (int index = 0; index < std::min(entries, 256); ++index) {
    ibv_gid gid{};
    in6_addr address{};
    if (ibv_query_gid(context, port, index, &gid) != 0) continue;
    std::memcpy(&address, gid.raw, sizeof(address));
    const bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&address);
    if (IN6_IS_ADDR_UNSPECIFIED(&address) || (has_one && !is_ipv4)) continue;
    route.dgid = gid;
    route.sgid_index = static_cast<uint8_t>(index);
    has_one = true;
    if (is_ipv4) break;
  }
  return route;
}

}  // namespace

void connect(ibv_qp* pair, uint32_t peer, uint8_t retries, uint8_t port) {
  ibv_port_attr attributes{};
  check(ibv_query_port(pair->context, port, &attributes), "ibv_query_port");
  ibv_qp_attr settings{};
  settings.port_num = settings.ah_attr.port_num = port;
  settings.qp_access_flags =
      IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
  settings.max_rd_atomic = settings.max_dest_rd_atomic = 1;
  settings.path_mtu = attributes.active_mtu;
  settings.dest_qp_num = peer;
  settings.ah_attr.dlid = attributes.lid;
  if (attributes.link_layer == IBV_LINK_LAYER_ETHERNET ||
      (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    settings.ah_attr.is_global = 1;
    settings.ah_attr.grh = route_to_self(pair->context, port, attributes.gid_tbl_len);
  }
  settings.min_rnr_timer = 12;
  settings.timeout = 18;
  settings.retry_cnt = retries;
  settings.rnr_retry = 7;
  const auto move_to = [&](ibv_qp_state state, int fields) {
    settings.qp_state = state;
    check(ibv_modify_qp(pair, &settings, IBV_QP_STATE | fields), "ibv_modify_qp");
  };
  move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  move_to(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                           IBV_QP_MAX_QP_RD_ATOMIC);
}

Link::Link(ibv_pd* domain, uint32_t depth, uint64_t extended, uint8_t port) {
  for (End* end : {&near, &far}) {
    end->completions =
        own(ibv_create_cq(domain->context, static_cast<int>(2 * depth), nullptr, nullptr, 0),
            ibv_destroy_cq, "ibv_create_cq");
    ibv_qp_init_attr_ex shape{};
    shape.send_cq = shape.recv_cq = end->completions.get();
    shape.cap = {.max_send_wr = depth,
                 .max_recv_wr = depth,
                 .max_send_sge = 1,
                 .max_recv_sge = 1,
                 .max_inline_data = 0};
    shape.qp_type = IBV_QPT_RC;
    shape.comp_mask = IBV_QP_INIT_ATTR_PD | (extended != 0 ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0);
    shape.pd = domain;
    shape.send_ops_flags = extended;
    end->pair = own(ibv_create_qp_ex(domain->context, &shape), ibv_destroy_qp, "ibv_create_qp_ex");
  }
  connect(near.pair.get(), far.pair->qp_num, 7, port);
  connect(far.pair.get(), near.pair->qp_num, 7, port);
}

ibv_wc Link::End::next_completion() const {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  ibv_wc completion{};
  while (ibv_poll_cq(completions.get(), 1, &completion) != 1) {
    if (std::chrono::steady_clock::now() > deadline) check(ETIMEDOUT, "waiting for a completion");
    std::this_thread::yield();
  }
  return completion;
}

ibv_wc_status Link::End::run(ibv_send_wr request) const {
  request.send_flags |= IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  check(ibv_post_send(pair.get(), &request, &refused), "ibv_post_send");
  return next_completion().status;
}

ibv_wc_status Link::End::write(ibv_sge source, const void* target, uint32_t rkey) const {
  ibv_send_wr request{};
  request.sg_list = &source;
  request.num_sge = 1;
  request.opcode = IBV_WR_RDMA_WRITE;
  request.wr.rdma.remote_addr = reinterpret_cast<uintptr_t>(target);
  request.wr.rdma.rkey = rkey;
  return run(request);
}

}  // namespace loopback
