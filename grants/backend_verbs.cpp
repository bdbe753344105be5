// All of these calls are inline in the header, so they need no library.
#include <cerrno>

#include "base/libibverbs.h"
#include "grants/windows.h"

namespace pinwatch::grants {

void use_verbs(ibv_pd* domain, pinwatch_window_backend& backend) {
  const ibv_device_attr device = libibverbs::attributes_of(domain->context).orig_attr;
  const auto has = [&](unsigned flags) {
    return device.max_mw > 0 && (device.device_cap_flags & flags) != 0;
  };
  backend = {};
  backend.context = domain;
  if (has(IBV_DEVICE_MEM_WINDOW)) backend.capabilities |= PINWATCH_DEVICE_WINDOW_1;
  if (has(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B)) {
    backend.capabilities |= PINWATCH_DEVICE_WINDOW_2;
  }
  // The kernel's bits can promise what the provider does not offer.
  if (domain->context->ops.alloc_mw == nullptr) backend.capabilities = 0;
  if (backend.capabilities != 0) {
    const ibv_mw_type type =
        (backend.capabilities & PINWATCH_DEVICE_WINDOW_2) != 0 ? IBV_MW_TYPE_2 : IBV_MW_TYPE_1;
    if (ibv_mw* trial = ibv_alloc_mw(domain, type)) {
      ibv_dealloc_mw(trial);
    } else if (errno == EOPNOTSUPP || errno == ENOSYS) {
      backend.capabilities = 0;
    }
  }
  // No capability bit says so. iWARP answers a READ with a write to the sink's key.
  if (domain->context->device->transport_type == IBV_TRANSPORT_IWARP) {
    backend.capabilities |= PINWATCH_DEVICE_REMOTE_SINK;
  }
  backend.open_window = [](void* context, uint32_t type, ibv_mw** window) {
    errno = EIO;
    *window = ibv_alloc_mw(static_cast<ibv_pd*>(context), static_cast<ibv_mw_type>(type));
    return *window != nullptr ? 0 : errno;
  };
  backend.close_window = [](void*, ibv_mw* window) { return libibverbs::close_window(window); };
  backend.bind_window_1 = [](void*, ibv_qp* pair, ibv_mw* window, ibv_mw_bind* bind) {
    return ibv_bind_mw(pair, window, bind);
  };
}

}  // namespace pinwatch::grants
