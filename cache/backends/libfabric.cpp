// Memory regions of the caller's libfabric domain. All of these calls are inline in the headers, so
// they need no library.
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>

#include "base/loader/loader.h"
#include "base/range.h"
#include "base/sized_struct.h"
#include "cache/backends/device.h"

namespace pinwatch::cache {
namespace {

// FI_MR_BASIC, which libfabric 2 deprecates, stands for these three.
constexpr int kBasicMode = 1;
constexpr int kBasicModeBits = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

// The verbs provider, and efa before libfabric 2.5, have caches of their own, in which a key would
// go on working after fi_close. This flag, their OFI_MR_NOCACHE, is in no installed header.
constexpr uint64_t kNotFromTheCache = uint64_t{1} << 60;

// FI_OPT_CXI_SET_PROV_KEY_CACHE, whose header is installed only with that provider.
constexpr int kCxiSetKeyCache = -(0xccc << 16) + 7;

// FI_MR_DMABUF and its struct fi_mr_dmabuf, which came with libfabric 1.20. The struct takes the
// place of the iovec.
constexpr uint64_t kIsDmaBuf = uint64_t{1} << 40;
struct DmaBuf {
  int descriptor;
  uint64_t offset;
  size_t length;
  void* base;  // the address of offset 0
};

// The values of enum fi_hmem_iface, by enum pinwatch_memory. Older headers lack the last.
constexpr std::array<int, 6> kInterfaces{FI_HMEM_SYSTEM, FI_HMEM_CUDA, FI_HMEM_CUDA,
                                         FI_HMEM_ROCR,   FI_HMEM_ZE,   4};

constexpr int kKeysToTry = 1024;

// For all domains together, since two caches may share one.
constinit std::atomic<uint64_t> keys_chosen{0};  // relaxed

struct Fabric {
  fid_domain* domain;
  fid_ep* endpoint;  // null without FI_MR_ENDPOINT
  int mode;
  size_t key_bytes;
  bool is_efa;
  bool uses_libibverbs;
  bool frees_at_failed_close;
  bool takes_dmabuf;
  // What the domain has not refused so far. Both are relaxed.
  std::atomic<uint64_t> flags{uses_libibverbs ? kNotFromTheCache : 0};
  std::atomic<uint64_t> allowed_access{~uint64_t{0}};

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

// From libfabric 2.5, efa refuses the flag and needs none. efa-direct refuses FI_WRITE, and FI_READ
// too, on cards that lack those operations. A remote right that the card lacks stays an error.
int open_on_efa(Fabric& fabric, fi_mr_attr& attributes, uint64_t form, fid_mr*& opened) {
  const uint64_t wanted = attributes.access & fabric.allowed_access.load(std::memory_order_relaxed);
  int error = -FI_EOPNOTSUPP;
  for (const uint64_t lacking : std::array<uint64_t, 3>{0, FI_WRITE, FI_WRITE | FI_READ}) {
    attributes.access = wanted & ~lacking;
    error = fi_mr_regattr(fabric.domain, &attributes,
                          form | fabric.flags.load(std::memory_order_relaxed), &opened);
    if (error == -FI_EBADFLAGS) {
      fabric.flags.store(0, std::memory_order_relaxed);
      error = fi_mr_regattr(fabric.domain, &attributes, form, &opened);
    }
    if (error == 0) fabric.allowed_access.fetch_and(~lacking, std::memory_order_relaxed);
    if (error != -FI_EOPNOTSUPP) break;
  }
  return error;
}

int open_region(Fabric& fabric, const pinwatch_region& region, fid_mr*& opened) {
  // The library reads the struct of the version that the program asked for, which may be longer.
  struct {
    fi_mr_attr known;
    std::array<uint64_t, 32> later;
  } attributes{};
  const iovec buffer{region.address, region.length};
  const DmaBuf dmabuf{region.dmabuf_fd, region.dmabuf_offset, region.length,
                      pointer_to(address_of(region.address) - region.dmabuf_offset)};
  const uint64_t form = region.dmabuf_fd >= 0 ? kIsDmaBuf : 0;
  attributes.known.mr_iov = form != 0 ? pointer_to<iovec>(address_of(&dmabuf)) : &buffer;
  attributes.known.iov_count = 1;
  attributes.known.access = access_of(region.access);
  // Unless the caller has given one, the provider exports a dma-buf itself, where it can use one.
  static_assert(sizeof(attributes.known.iface) == sizeof(int));
  std::memcpy(&attributes.known.iface, &kInterfaces.at(region.memory), sizeof(int));
  attributes.known.device.cuda = region.device;  // each member of that union is an int
  if (fabric.is_efa) return open_on_efa(fabric, attributes.known, form, opened);
  const uint64_t flags = form | fabric.flags.load(std::memory_order_relaxed);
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
  if (error == -FI_ENOSPC) return -ENOMEM;  // cxi's table is full, and eviction makes room
  return error <= -FI_ERRNO_OFFSET ? -EIO : error;
}

int register_range(void* context, pinwatch_region* region) {
  Fabric& fabric = *static_cast<Fabric*>(context);
  if ((region->access & PINWATCH_WINDOW_BIND) != 0) return -EOPNOTSUPP;
  if (region->dmabuf_fd >= 0 && !fabric.takes_dmabuf) return -EOPNOTSUPP;
  fid_mr* opened = nullptr;
  int error = open_region(fabric, *region, opened);
  if (error != 0) return as_errno(error);
  if (fabric.endpoint != nullptr) {
    error = fi_mr_bind(opened, &fabric.endpoint->fid, 0);
    if (error == 0) error = fi_mr_enable(opened);
    if (error != 0) {
      fi_close(&opened->fid);
      return as_errno(error);
    }
  }
  if (fabric.uses_libibverbs) give_back_to_children(*region);
  region->rkey = narrow_key(fi_mr_key(opened));
  region->handle = opened;
  return 0;
}

// After an error the cache would try again, which needs a region that still exists.
int deregister(void* context, const pinwatch_region* region) {
  const int error = fi_close(&static_cast<fid_mr*>(region->handle)->fid);
  return static_cast<Fabric*>(context)->frees_at_failed_close ? 0 : as_errno(error);
}

void add_wide_fields(void* context, const pinwatch_region& region, pinwatch_key& key) {
  auto* const opened = static_cast<fid_mr*>(region.handle);
  key.descriptor = fi_mr_desc(opened);
  key.rkey = fi_mr_key(opened);
  if ((static_cast<Fabric*>(context)->mode & FI_MR_VIRT_ADDR) == 0) {
    key.base = address_of(region.address);
  }
}

bool variable_is(const char* name, std::string_view value) {
  const char* const set = std::getenv(name);
  return set != nullptr && set == value;
}

// cxi takes the pages of each region from libfabric's cache, whatever the flags. So that cache must
// be off, or have a monitor that sees raw system calls. Attaching ours succeeds if it is the
// monitor already, or if there is no cache. A plugin and a renamed library have monitors of their
// own.
bool maps_the_present_pages(const fid_domain& domain) {
  if (variable_is("FI_MR_CACHE_MAX_COUNT", "0") || variable_is("FI_MR_CACHE_MONITOR", "disabled") ||
      variable_is("FI_MR_CACHE_MONITOR", "kdreg2")) {
    return true;
  }
  const link_map* const provider = object_of(domain.ops);
  const std::string_view file = file_name_in(provider != nullptr ? provider->l_name : "");
  return !file.starts_with("libcxi-fi") && !file.starts_with("libfabric-") &&
         pinwatch_attach_libfabric() == 0;
}

// With cxi's cache of keys, fi_close does not end one. Regions that exist keep their kind of key.
int prepare_cxi(fid_domain& domain, int mode) {
  if (!maps_the_present_pages(domain)) return -EBUSY;
  if ((mode & FI_MR_PROV_KEY) == 0) return 0;
  bool caches_keys = false;
  return fi_control(&domain.fid, kCxiSetKeyCache, &caches_keys) == 0 ? 0 : -EOPNOTSUPP;
}

}  // namespace

int Device::use_libfabric(fid_domain* domain, const fi_info* info, fid_ep* endpoint,
                          bool has_manual_progress) {
  if (domain == nullptr || info == nullptr || info->domain_attr == nullptr ||
      info->fabric_attr == nullptr) {
    return -EINVAL;
  }
  const fi_domain_attr& attributes = *info->domain_attr;
  const int mode = attributes.mr_mode == kBasicMode ? kBasicModeBits : attributes.mr_mode;
  const bool binds = (mode & FI_MR_ENDPOINT) != 0;
  // Enabling or closing a region drives the queues of its endpoint.
  const bool lacks_lock = attributes.threading == FI_THREAD_DOMAIN ||
                          (binds && attributes.threading == FI_THREAD_COMPLETION);
  if ((mode & FI_MR_RAW) != 0 || (lacks_lock && !has_manual_progress)) return -EOPNOTSUPP;
  if (binds && endpoint == nullptr) return -EINVAL;
  // Any other would take the struct for an iovec.
  const bool knows_dmabuf =
      (info->caps & FI_HMEM) != 0 && info->fabric_attr->api_version >= FI_VERSION(1, 20);
  const char* const given_name = info->fabric_attr->prov_name;
  const std::string_view name = given_name != nullptr ? given_name : "";
  const bool is_efa = name.starts_with("efa");
  const bool uses_libibverbs = is_efa || name.starts_with("verbs");
  if (const int error = name.starts_with("cxi") ? prepare_cxi(*domain, mode) : 0) return error;
  const size_t key_bytes = std::min(value_or(attributes.mr_key_size, SIZE_MAX), sizeof(uint32_t));
  auto* fabric = new (std::nothrow)
      Fabric{domain,          binds ? endpoint : nullptr,          mode,        key_bytes, is_efa,
             uses_libibverbs, is_efa || name.ends_with("ofi_rxm"), knows_dmabuf};
  if (fabric == nullptr) return -ENOMEM;
  backend = {sizeof(pinwatch_backend), fabric, register_range, deregister, nullptr, nullptr, 0};
  complete_key = add_wide_fields;
  if (uses_libibverbs) max_regions = share_of_keys(attributes.mr_cnt);
  // efa adds remote read to FI_SEND, and verbs with its cache on gives every right.
  adds_remote_rights = uses_libibverbs;
  if (uses_libibverbs) may_keep_pins = verbs_may_keep_pins;
  close_backend = [](void* context) { delete static_cast<Fabric*>(context); };
  return 0;
}

}  // namespace pinwatch::cache
