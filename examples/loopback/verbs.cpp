#include "examples/loopback/verbs.h"

#include <netinet/in.h>

#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>

namespace loopback {
namespace {

constexpr uint8_t kPort = 1;

void check(int error, const char* what) {
  if (error != 0) throw std::system_error(error, std::generic_category(), what);
}

template <class T>
Owned<T> own(T* object, int (*destroy)(T*), const char* what) {
  if (object == nullptr) check(errno, what);
  return {object, destroy};
}

// On RoCE the first entry is link-local, which need not be routable. An IPv4 one is.
ibv_global_route route_to_self(ibv_context* context, const ibv_port_attr& port) {
  ibv_global_route route{};
  route.hop_limit = 1;
  ibv_query_gid(context, kPort, 0, &route.dgid);
  for (int index = 0; index < std::min(port.gid_tbl_len, 256); ++index) {
    ibv_gid gid{};
    in6_addr address{};
    if (ibv_query_gid(context, kPort, index, &gid) != 0) break;
    std::memcpy(&address, gid.raw, sizeof(address));
    if (IN6_IS_ADDR_V4MAPPED(&address)) {
      route.dgid = gid;
      route.sgid_index = static_cast<uint8_t>(index);
      break;
    }
  }
  return route;
}

}  // namespace

void connect(ibv_qp* pair, uint32_t peer) {
  ibv_port_attr port{};
  check(ibv_query_port(pair->context, kPort, &port), "ibv_query_port");
  ibv_qp_attr settings{};
  settings.port_num = settings.ah_attr.port_num = kPort;
  settings.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  settings.max_rd_atomic = settings.max_dest_rd_atomic = 1;
  settings.path_mtu = port.active_mtu;
  settings.dest_qp_num = peer;
  settings.ah_attr.dlid = port.lid;
  if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
    settings.ah_attr.is_global = 1;
    settings.ah_attr.grh = route_to_self(pair->context, port);
  }
  settings.min_rnr_timer = 12;
  settings.timeout = 18;
  settings.retry_cnt = settings.rnr_retry = 7;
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

Link::Link(ibv_pd* domain, uint32_t depth, uint64_t extended) {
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
  connect(near.pair.get(), far.pair->qp_num);
  connect(far.pair.get(), near.pair->qp_num);
}

ibv_wc_status Link::End::run(ibv_send_wr request) const {
  request.send_flags |= IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  check(ibv_post_send(pair.get(), &request, &refused), "ibv_post_send");
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  ibv_wc completion{};
  while (ibv_poll_cq(completions.get(), 1, &completion) != 1) {
    if (std::chrono::steady_clock::now() > deadline) check(ETIMEDOUT, "waiting for a completion");
    std::this_thread::yield();
  }
  return completion.status;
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

std::unique_ptr<Verbs> Verbs::open() {
  std::vector<std::unique_ptr<Verbs>> first = open_several(1);
  return first.empty() ? nullptr : std::move(first[0]);
}

std::vector<std::unique_ptr<Verbs>> Verbs::open_several(size_t most) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(ibv_get_device_list(&count),
                                                                     ibv_free_device_list);
  std::vector<std::unique_ptr<Verbs>> opened;
  for (int index = 0; devices != nullptr && index < count && opened.size() < most; ++index) {
    Owned<ibv_context> context(ibv_open_device(devices.get()[index]), ibv_close_device);
    ibv_port_attr port{};
    if (context != nullptr && ibv_query_port(context.get(), kPort, &port) == 0 &&
        port.state == IBV_PORT_ACTIVE) {
      opened.push_back(std::make_unique<Verbs>(std::move(context)));
    }
  }
  return opened;
}

Verbs::Verbs(Owned<ibv_context> context)
    : context_(std::move(context)),
      domain_(own(ibv_alloc_pd(context_.get()), ibv_dealloc_pd, "ibv_alloc_pd")) {}

std::string Verbs::name() const {
  return std::string("RDMA device ") + ibv_get_device_name(context_->device);
}

bool Verbs::has_odp() const {
  ibv_device_attr_ex device{};
  check(ibv_query_device_ex(context_.get(), nullptr, &device), "ibv_query_device_ex");
  return (device.odp_caps.general_caps & IBV_ODP_SUPPORT) != 0;
}

Owned<ibv_mr> Verbs::register_buffer(void* address, size_t length, unsigned access) const {
  return own(ibv_reg_mr(domain(), address, length, access), ibv_dereg_mr, "ibv_reg_mr");
}

uint32_t Verbs::pin(void* address, size_t length) {
  return pinned_.emplace_back(register_buffer(address, length, IBV_ACCESS_LOCAL_WRITE))->lkey;
}

std::string Verbs::send(const void* address, size_t length, uint32_t key) {
  std::string arrived(length, '\0');
  const auto sink =
      register_buffer(arrived.data(), length, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  const ibv_wc_status status = Link(domain()).far.write(
      {reinterpret_cast<uintptr_t>(address), static_cast<uint32_t>(length), key}, arrived.data(),
      sink->rkey);
  if (status != IBV_WC_SUCCESS) check(EIO, ibv_wc_status_str(status));
  return arrived;
}

ibv_wc_status Verbs::write_as_peer(const void* target, uint32_t rkey,
                                   std::string_view bytes) const {
  std::string copy(bytes);
  const auto source = register_buffer(copy.data(), copy.size(), 0);
  return Link(domain()).far.write(
      {reinterpret_cast<uintptr_t>(copy.data()), static_cast<uint32_t>(copy.size()), source->lkey},
      target, rkey);
}

}  // namespace loopback
