// Memory regions of the caller's libfabric domain. All of these calls are inline in the headers, so
// they need no library.
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <new>
#include <string_view>

#include "base/range.h"
#include "cache/device.h"

namespace pinwatch::cache {
namespace {

// FI_MR_BASIC, which libfabric 2 deprecates, stands for these three.
constexpr int kBasicMode = 1;
constexpr int kBasicModeBits = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

// The verbs and efa providers have caches of their own, in which a key would go on working after
// fi_close. This flag, their OFI_MR_NOCACHE, is in no installed header.
constexpr uint64_t kNotFromTheCache = uint64_t{1} << 60;

constexpr int kKeysToTry = 1024;

// For all domains together, since two caches may share one.
constinit std::atomic<uint64_t> keys_chosen{0};  // relaxed

struct Fabric {
  fid_domain* domain;
  fid_ep* endpoint;  // null without FI_MR_ENDPOINT
  int mode;
  size_t key_bytes;
  bool uses_libibverbs;

  // Most programs count their own keys from 0, so ours are in the upper half. They have at most 32
  // bits, for pinwatch_region::rkey.
  [[nodiscard]] uint64_t choose_key() const {
    const uint64_t half = uint64_t{1} << (8 * key_bytes - 1);
    return half + keys_chosen.fetch_add(1, std::memory_order_relaxed) % (half - 1);
  }
};

uint64_t access_of(uint32_t rights) {
  uint64_t access = FI_SEND | FI_WRITE;
  if ((rights & PINWATCH_LOCAL_WRITE) != 0) access |= FI_RECV | FI_READ;
  if ((rights & (PINWATCH_REMOTE_READ | PINWATCH_REMOTE_ATOMIC)) != 0) access |= FI_REMOTE_READ;
  if ((rights & (PINWATCH_REMOTE_WRITE | PINWATCH_REMOTE_ATOMIC)) != 0) access |= FI_REMOTE_WRITE;
  return access;
}

int open_region(const Fabric& fabric, const pinwatch_region& region, fid_mr*& opened) {
  // The library reads the struct of the version that the program asked for, which may be longer.
  struct {
    fi_mr_attr known;
    std::array<uint64_t, 32> later;
  } attributes{};
  const iovec buffer{region.address, region.length};
  attributes.known.mr_iov = &buffer;
  attributes.known.iov_count = 1;
  attributes.known.access = access_of(region.access);
  // The provider exports a dma-buf itself, where it can use one.
  if (region.memory != PINWATCH_MEMORY_HOST) {
    attributes.known.iface = FI_HMEM_CUDA;
    attributes.known.device.cuda = region.device;
  }
  const uint64_t flags = fabric.uses_libibverbs ? kNotFromTheCache : 0;
  if ((fabric.mode & FI_MR_PROV_KEY) != 0) {
    return fi_mr_regattr(fabric.domain, &attributes.known, flags, &opened);
  }
  int error = -FI_ENOKEY;
  for (int attempt = 0; error == -FI_ENOKEY && attempt < kKeysToTry; ++attempt) {
    attributes.known.requested_key = fabric.choose_key();
    error = fi_mr_regattr(fabric.domain, &attributes.known, flags, &opened);
  }
  return error;
}

// libfabric's own numbers mean nothing to strerror.
int as_errno(int error) {
  if (error == -FI_ENOKEY) return -ENOKEY;
  return error <= -FI_ERRNO_OFFSET ? -EIO : error;
}

int register_range(void* context, pinwatch_region* region) {
  const Fabric& fabric = *static_cast<Fabric*>(context);
  if ((region->access & PINWATCH_WINDOW_BIND) != 0) return -EOPNOTSUPP;
  fid_mr* opened = nullptr;
  int error = open_region(fabric, *region, opened);
  if (error != 0) return as_errno(error);
  if (fabric.endpoint != nullptr) {
    error = fi_mr_bind(opened, &fabric.endpoint->fid, 0);
    if (error == 0) error = fi_mr_enable(opened);
    if (error != 0) return fi_close(&opened->fid), as_errno(error);
  }
  if (fabric.uses_libibverbs) give_back_to_children(*region);
  region->rkey = narrow_key(fi_mr_key(opened));
  region->handle = opened;
  return 0;
}

int deregister(void* /*context*/, const pinwatch_region* region) {
  return as_errno(fi_close(&static_cast<fid_mr*>(region->handle)->fid));
}

void add_wide_fields(void* context, const pinwatch_region& region, pinwatch_key& key) {
  auto* const opened = static_cast<fid_mr*>(region.handle);
  key.descriptor = fi_mr_desc(opened);
  key.rkey = fi_mr_key(opened);
  if ((static_cast<Fabric*>(context)->mode & FI_MR_VIRT_ADDR) == 0) {
    key.base = address_of(region.address);
  }
}

}  // namespace

int Device::use_libfabric(fid_domain* domain, const fi_info* info, fid_ep* endpoint) {
  if (domain == nullptr || info == nullptr || info->domain_attr == nullptr ||
      info->fabric_attr == nullptr) {
    return -EINVAL;
  }
  const fi_domain_attr& attributes = *info->domain_attr;
  const int mode = attributes.mr_mode == kBasicMode ? kBasicModeBits : attributes.mr_mode;
  // pinwatch's threads register and deregister while the caller's use the domain.
  if ((mode & FI_MR_RAW) != 0 || attributes.threading == FI_THREAD_DOMAIN) return -EOPNOTSUPP;
  const bool binds = (mode & FI_MR_ENDPOINT) != 0;
  if (binds && endpoint == nullptr) return -EINVAL;
  const char* const name = info->fabric_attr->prov_name;
  const std::string_view provider = name != nullptr ? name : "";
  const size_t key_bytes = attributes.mr_key_size;
  auto* fabric = new (std::nothrow)
      Fabric{domain, binds ? endpoint : nullptr, mode,
             key_bytes != 0 ? std::min(key_bytes, sizeof(uint32_t)) : sizeof(uint32_t),
             provider.starts_with("verbs") || provider.starts_with("efa")};
  if (fabric == nullptr) return -ENOMEM;
  backend = {sizeof(pinwatch_backend), fabric, register_range, deregister, nullptr, nullptr, 0};
  complete_key = add_wide_fields;
  if (fabric->uses_libibverbs) may_keep_pins = verbs_may_keep_pins;
  close_backend = [](void* context) { delete static_cast<Fabric*>(context); };
  return 0;
}

}  // namespace pinwatch::cache
