// libibverbs' own functions, never the preload's. The library is opened when first wanted.
#pragma once

#include <infiniband/verbs.h>
#include <pinwatch/pinwatch.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/loader/loader.h"

namespace pinwatch::libibverbs {

inline constexpr const char* kLibrary = "libibverbs.so.1";

// ibv_reg_mr and ibv_reg_mr_iova are this one with fewer arguments.
inline constinit auto reg_mr = PINWATCH_LAZY(kLibrary, ibv_reg_mr_iova2);
// Headers before rdma-core 34 lack this function.
inline constinit LazyFunction<ibv_mr*(ibv_pd*, uint64_t, size_t, uint64_t, int, int)> reg_dmabuf_mr{
    kLibrary, "ibv_reg_dmabuf_mr"};
inline constinit auto get_device_list = PINWATCH_LAZY(kLibrary, ibv_get_device_list);
inline constinit auto rereg_mr = PINWATCH_LAZY(kLibrary, ibv_rereg_mr);
inline constinit auto dereg_mr = PINWATCH_LAZY(kLibrary, ibv_dereg_mr);
inline constinit auto open_device = PINWATCH_LAZY(kLibrary, ibv_open_device);
inline constinit auto alloc_pd = PINWATCH_LAZY(kLibrary, ibv_alloc_pd);
inline constinit auto query_qp = PINWATCH_LAZY(kLibrary, ibv_query_qp);
inline constinit auto dealloc_pd = PINWATCH_LAZY(kLibrary, ibv_dealloc_pd);
inline constinit auto close_device = PINWATCH_LAZY(kLibrary, ibv_close_device);
inline constinit auto unimport_pd = PINWATCH_LAZY(kLibrary, ibv_unimport_pd);
inline constinit auto unimport_mr = PINWATCH_LAZY(kLibrary, ibv_unimport_mr);

// An address in the copy of libibverbs that has opened the device, or null. The library fills this
// entry itself, and the provider the others. In the system's copy the preload may have diverted it.
inline const void* mark_of(ibv_context* device) {
  if (device == nullptr || device->abi_compat != __VERBS_ABI_IS_EXTENDED) return nullptr;
  verbs_context* extended = __extension__ verbs_get_ctx_op(device, create_cq_ex);
  if (extended == nullptr) return nullptr;
  return reinterpret_cast<const void*>(std::atomic_ref(extended->create_cq_ex).load());
}

// Whether the functions above are not those of the device, because a copy such as a Python wheel's
// has opened it.
inline bool is_of_other_copy(ibv_context* device) {
  const link_map* const maker = object_of(mark_of(device));
  return maker != nullptr && file_name_in(maker->l_name).starts_with("libibverbs") &&
         maker != object_of(dereg_mr.get());
}

// After ibv_unimport_mr the kernel's region belongs to whoever has imported it. end() then frees
// only the struct.
inline void disown(ibv_mr& region) { region.pd = reinterpret_cast<ibv_pd*>(&region); }

// All zero if the device does not answer. ibv_query_device_ex is inline, and would link us to the
// library for its fallback.
inline ibv_device_attr_ex attributes_of(ibv_context* device) {
  ibv_device_attr_ex attributes{};
  const verbs_context* extended = __extension__ verbs_get_ctx_op(device, query_device_ex);
  const bool known = extended != nullptr && extended->query_device_ex(device, nullptr, &attributes,
                                                                      sizeof(attributes)) == 0;
  return known ? attributes : ibv_device_attr_ex{};
}

// Takes the result of a call that destroys an object. When a card is removed, the kernel ends its
// objects and fails each call with EIO. One that we kept would be used after the device is closed.
inline int unless_removed(ibv_context* device, int error) {
  return error == EIO && attributes_of(device).orig_attr.phys_port_cnt == 0 ? 0 : error;
}

// Returns 0 or a negative errno value.
inline int end(ibv_mr* region) {
  ibv_context* const device = region->context;
  if (address_of(region->pd) != address_of(region)) {
    return -unless_removed(device, dereg_mr.get()(region));
  }
  unimport_mr.get()(region);
  return 0;
}

inline int close_window(ibv_mw* window) {
  ibv_context* const device = window->context;
  return unless_removed(device, ibv_dealloc_mw(window));
}

// With IBV_QP_STATE in the mask, libibverbs would write the answer into the program's struct.
inline bool is_in_error(ibv_qp& pair) {
  ibv_qp_attr now{};
  ibv_qp_init_attr shape{};
  return query_qp.get() != nullptr && query_qp.get()(&pair, &now, IBV_QP_CUR_STATE, &shape) == 0 &&
         now.qp_state == IBV_QPS_ERR;
}

// The operations that can touch memory with these rights, as ODP capability bits. Without a remote
// right a region can still be the source of a send or a write, and with local write the sink of a
// receive or a read.
inline uint32_t operations(uint32_t access) {
  uint32_t needed = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE;
  if ((access & PINWATCH_LOCAL_WRITE) != 0) needed |= IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_READ;
  if ((access & PINWATCH_REMOTE_READ) != 0) needed |= IBV_ODP_SUPPORT_READ;
  if ((access & PINWATCH_REMOTE_ATOMIC) != 0) needed |= IBV_ODP_SUPPORT_ATOMIC;
  return needed;
}

// `wanted` is a mask of enum pinwatch_transport.
inline bool can_page(const ibv_device_attr_ex& device, uint64_t wanted, uint32_t access) {
  const ibv_odp_caps& odp = device.odp_caps;
  if ((odp.general_caps & IBV_ODP_SUPPORT) == 0) return false;
  struct Transport {
    uint64_t flag;
    uint32_t paged;
    uint32_t possible;
  };
  constexpr uint32_t kMessages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV;
  const std::array<Transport, 4> transports{{
      {PINWATCH_TRANSPORT_RC, odp.per_transport_caps.rc_odp_caps, UINT32_MAX},
      {PINWATCH_TRANSPORT_UC, odp.per_transport_caps.uc_odp_caps,
       kMessages | IBV_ODP_SUPPORT_WRITE},
      {PINWATCH_TRANSPORT_UD, odp.per_transport_caps.ud_odp_caps, kMessages},
      // XRC receives only through a shared queue.
      {PINWATCH_TRANSPORT_XRC, device.xrc_odp_caps, ~uint32_t{IBV_ODP_SUPPORT_RECV}},
  }};
  return std::all_of(transports.begin(), transports.end(), [&](const Transport& transport) {
    const bool shared_queue =
        transport.flag == PINWATCH_TRANSPORT_XRC || (wanted & PINWATCH_TRANSPORT_SRQ) != 0;
    const bool receives = (access & PINWATCH_LOCAL_WRITE) != 0;
    const uint32_t needed = (operations(access) & transport.possible) |
                            (shared_queue && receives ? uint32_t{IBV_ODP_SUPPORT_SRQ_RECV} : 0);
    return (wanted & transport.flag) == 0 || (needed & ~transport.paged) == 0;
  });
}

// Returns 0 or a negative errno value.
inline int register_memory(ibv_pd* domain, void* address, size_t length, uint64_t iova,
                           unsigned access, ibv_mr*& region) {
  if (reg_mr.get() == nullptr || dereg_mr.get() == nullptr) return -ELIBACC;
  errno = 0;
  region = reg_mr.get()(domain, address, length, iova, access);
  if (region != nullptr) return 0;
  return errno > 0 ? -errno : -EIO;
}

}  // namespace pinwatch::libibverbs
