// libibverbs' own functions, never the preload's. The library is opened when first wanted.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>

#include "base/loader.h"

namespace pinwatch::libibverbs {

inline constexpr const char* kLibrary = "libibverbs.so.1";

// ibv_reg_mr and ibv_reg_mr_iova are this one with fewer arguments.
inline constinit LazyFunction<decltype(ibv_reg_mr_iova2)> reg_mr{kLibrary, "ibv_reg_mr_iova2"};
inline constinit LazyFunction<decltype(ibv_rereg_mr)> rereg_mr{kLibrary, "ibv_rereg_mr"};
inline constinit LazyFunction<decltype(ibv_dereg_mr)> dereg_mr{kLibrary, "ibv_dereg_mr"};
inline constinit LazyFunction<decltype(ibv_dealloc_pd)> dealloc_pd{kLibrary, "ibv_dealloc_pd"};
inline constinit LazyFunction<decltype(ibv_close_device)> close_device{kLibrary,
                                                                       "ibv_close_device"};
inline constinit LazyFunction<decltype(ibv_unimport_pd)> unimport_pd{kLibrary, "ibv_unimport_pd"};

// All zero if the device does not answer. ibv_query_device_ex is inline, and would link us to the
// library for its fallback.
inline ibv_device_attr_ex attributes_of(ibv_context* device) {
  ibv_device_attr_ex attributes{};
  const verbs_context* extended = verbs_get_ctx_op(device, query_device_ex);
  const bool known = extended != nullptr && extended->query_device_ex(device, nullptr, &attributes,
                                                                      sizeof(attributes)) == 0;
  return known ? attributes : ibv_device_attr_ex{};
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
