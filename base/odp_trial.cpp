#include "base/odp_trial.h"

#include <netinet/in.h>

#include <bit>
#include <memory>
#include <span>

#include "base/containers/arena.h"
#include "base/libibverbs.h"
#include "base/linux/sys.h"
#include "base/scoped.h"

// The header's macro would link us to the library.
#undef ibv_query_port

namespace pinwatch::odp_trial {
namespace {

using libibverbs::kLibrary;

constinit auto open_device = PINWATCH_LAZY(kLibrary, ibv_open_device);
constinit auto alloc_pd = PINWATCH_LAZY(kLibrary, ibv_alloc_pd);
constinit auto create_cq = PINWATCH_LAZY(kLibrary, ibv_create_cq);
constinit auto destroy_cq = PINWATCH_LAZY(kLibrary, ibv_destroy_cq);
constinit auto create_qp = PINWATCH_LAZY(kLibrary, ibv_create_qp);
constinit auto destroy_qp = PINWATCH_LAZY(kLibrary, ibv_destroy_qp);
constinit auto modify_qp = PINWATCH_LAZY(kLibrary, ibv_modify_qp);
constinit auto query_gid = PINWATCH_LAZY(kLibrary, ibv_query_gid);
constinit LazyFunction<int(ibv_context*, uint8_t, ibv_port_attr*)> query_port{kLibrary,
                                                                              "ibv_query_port"};

constexpr unsigned kRights =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

bool has_all_functions() {
  const auto exist = [](auto&... functions) { return ((functions.get() != nullptr) && ...); };
  return exist(open_device, alloc_pd, create_cq, destroy_cq, create_qp, destroy_qp, modify_qp,
               query_gid, query_port);
}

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

bool connect_to_itself(ibv_qp& pair, uint8_t ports) {
  ibv_port_attr port{};
  uint8_t number = 0;
  while (port.state != IBV_PORT_ACTIVE) {
    if (number == ports || query_port.get()(pair.context, ++number, &port) != 0) return false;
  }
  ibv_qp_attr settings{};
  settings.port_num = settings.ah_attr.port_num = number;
  settings.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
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

std::span<uint8_t> bytes_of(const ibv_mr& region) {
  return {static_cast<uint8_t*>(region.addr), region.length};
}

// The bytes cross two page boundaries, and start at another offset on each side.
Result move(ibv_qp& pair, ibv_wr_opcode opcode, const ibv_mr& from, const ibv_mr& to) {
  const size_t length = 2 * page_size() + 1001;
  const std::span source = bytes_of(from).subspan(101, length);
  const std::span target = bytes_of(to).subspan(333, length);
  std::ranges::fill(bytes_of(to), 0);
  std::ranges::generate(bytes_of(from),
                        [next = 0]() mutable { return static_cast<uint8_t>(1 + next++ % 251); });

  const bool writes = opcode == IBV_WR_RDMA_WRITE;
  ibv_sge local{address_of((writes ? source : target).data()), static_cast<uint32_t>(length),
                (writes ? from : to).lkey};
  ibv_send_wr request{};
  request.sg_list = &local;
  request.num_sge = 1;
  request.opcode = opcode;
  request.send_flags = IBV_SEND_SIGNALED;
  request.wr.rdma.remote_addr = address_of((writes ? target : source).data());
  request.wr.rdma.rkey = (writes ? to : from).rkey;
  ibv_send_wr* refused = nullptr;
  ibv_wc completion{};
  const auto has_completed = [&] { return ibv_poll_cq(pair.send_cq, 1, &completion) == 1; };
  if (ibv_post_send(&pair, &request, &refused) != 0 ||
      !sys::poll_until(2 * sys::kSecond, has_completed) || completion.status != IBV_WC_SUCCESS) {
    return Result::kCannotBeTried;
  }
  return std::ranges::equal(source, target) ? Result::kPassed : Result::kWrongBytes;
}

Owned<ibv_mr> register_part(ibv_pd* domain, Range part, unsigned access) {
  ibv_mr* region = nullptr;
  libibverbs::register_memory(domain, part.pointer(), part.size(), part.start, access, region);
  return {region, libibverbs::dereg_mr.get()};
}

Result run_in(ibv_pd* domain, Range memory, unsigned paging) {
  const ibv_device_attr_ex device = libibverbs::attributes_of(domain->context);
  const uintptr_t middle = memory.start + memory.size() / 2;
  const auto pinned = register_part(domain, {memory.start, middle}, kRights);
  const auto paged = register_part(domain, {middle, memory.end}, kRights | paging);
  const Owned<ibv_cq> completions(create_cq.get()(domain->context, 1, nullptr, nullptr, 0),
                                  destroy_cq.get());
  if (!pinned || !paged || !completions) return Result::kCannotBeTried;
  ibv_qp_init_attr shape{};
  shape.send_cq = shape.recv_cq = completions.get();
  shape.cap.max_send_wr = shape.cap.max_recv_wr = shape.cap.max_send_sge = shape.cap.max_recv_sge =
      1;
  shape.qp_type = IBV_QPT_RC;
  const Owned<ibv_qp> pair(create_qp.get()(domain, &shape), destroy_qp.get());
  if (!pair || !connect_to_itself(*pair, device.orig_attr.phys_port_cnt)) {
    return Result::kCannotBeTried;
  }

  const bool pages_reads =
      paging == 0 || (device.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_READ) != 0;
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    if (opcode == IBV_WR_RDMA_READ && !pages_reads) break;
    Result result = move(*pair, opcode, *paged, *pinned);
    if (result == Result::kPassed) result = move(*pair, opcode, *pinned, *paged);
    if (result != Result::kPassed) return result;
  }
  return Result::kPassed;
}

}  // namespace

Result run(ibv_device* device, unsigned paging) {
  const CallerState caller;
  if (device == nullptr || !has_all_functions()) return Result::kCannotBeTried;
  const Owned<ibv_context> context(open_device.get()(device), libibverbs::close_device.get());
  const Owned<ibv_pd> domain(context ? alloc_pd.get()(context.get()) : nullptr,
                             libibverbs::dealloc_pd.get());
  const size_t bytes = 6 * page_size();
  void* const memory = domain ? map_private(bytes) : nullptr;
  if (memory == nullptr) return Result::kCannotBeTried;
  const Result result = run_in(domain.get(), Range::clamped(address_of(memory), bytes), paging);
  unmap_private(memory, bytes);
  return result;
}

}  // namespace pinwatch::odp_trial
