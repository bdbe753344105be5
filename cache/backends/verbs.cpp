#include <sys/mman.h>

#include <new>

#include "base/containers/arena.h"
#include "base/device_trials.h"
#include "base/libibverbs.h"
#include "base/linux/huge_pages.h"
#include "base/linux/mappings.h"
#include "base/remembered.h"
#include "base/scoped.h"
#include "base/sized_struct.h"
#include "cache/backends/device.h"
#include "cache/client.h"
#include "cache/setup.h"

namespace pinwatch::cache {
namespace {

constinit LazyFunction<int(void*, size_t)> protect{libibverbs::kLibrary, "ibv_dontfork_range"};
constinit LazyFunction<int(void*, size_t)> unprotect{libibverbs::kLibrary, "ibv_dofork_range"};
// Headers before rdma-core 35 lack this function and its IBV_FORK_UNNEEDED.
constinit LazyFunction<int()> status{libibverbs::kLibrary, "ibv_is_fork_initialized"};
constexpr int kUnneeded = 2;

// ibv_is_fork_initialized may say "unneeded" while protection is on. So the library is asked to
// protect one of two pages, which splits their mapping if it does anything. If the test fails,
// protection counts as on.
bool splits_a_mapping() {
  const SavedErrno saved;
  if (protect.get() == nullptr || unprotect.get() == nullptr) return false;
  void* const pages = map_private(2 * page_size());
  if (pages == nullptr) return true;
  bool split = true;
  if (protect.get()(pages, page_size()) == 0) {
    Mapping first;
    split = MappingReader().find(address_of(pages), first) != 0 ||
            first.range.end == address_of(pages) + page_size();
    unprotect.get()(pages, page_size());
  }
  unmap_private(pages, 2 * page_size());
  return split;
}

// From Linux 5.12 a child gets a copy of each pinned page, and needs no protection.
bool says_unneeded() {
  const SavedErrno saved;
  return status.get() != nullptr && status.get()() == kUnneeded;
}

struct Verbs {
  // Whether the device may be given ODP regions.
  enum class Paging : uint8_t { kUntried, kAllowed, kRefused };

  ibv_pd* domain;
  uint64_t transports;
  std::atomic<Paging> paging;  // relaxed; two threads that try it at once do no harm
  ibv_device_attr_ex device{};
};

int supports_odp(void* context, uint32_t access) {
  using enum Verbs::Paging;
  Verbs& verbs = *static_cast<Verbs*>(context);
  if (!libibverbs::can_page(verbs.device, verbs.transports, access)) return 0;
  if (verbs.paging.load(std::memory_order_relaxed) == kUntried) {
    const bool works =
        device_trials::odp(verbs.domain->context->device) == device_trials::Result::kPassed;
    verbs.paging.store(works ? kAllowed : kRefused, std::memory_order_relaxed);
  }
  return verbs.paging.load(std::memory_order_relaxed) == kAllowed ? 1 : 0;
}

int register_dmabuf(ibv_pd* domain, const pinwatch_region& region, ibv_mr*& registered) {
  if (libibverbs::reg_dmabuf_mr.get() == nullptr || libibverbs::dereg_mr.get() == nullptr) {
    return -EOPNOTSUPP;
  }
  errno = 0;
  registered = libibverbs::reg_dmabuf_mr.get()(domain, region.dmabuf_offset, region.length,
                                               address_of(region.address), region.dmabuf_fd,
                                               static_cast<int>(region.access));
  return registered != nullptr ? 0 : -value_or(errno, EIO);
}

// GPU memory that is registered by its address goes through the peer-memory module.
int register_range(void* context, pinwatch_region* region) {
  ibv_pd* const domain = static_cast<Verbs*>(context)->domain;
  const unsigned paging = region->kind == PINWATCH_KIND_ODP ? IBV_ACCESS_ON_DEMAND : 0;
  ibv_mr* registered = nullptr;
  const int error = region->dmabuf_fd >= 0
                        ? register_dmabuf(domain, *region, registered)
                        : libibverbs::register_memory(domain, region->address, region->length,
                                                      address_of(region->address),
                                                      region->access | paging, registered);
  if (error != 0) return error;
  give_back_to_children(*region);
  region->lkey = registered->lkey;
  region->rkey = registered->rkey;
  region->handle = registered;
  return 0;
}

int deregister(void* /*context*/, const pinwatch_region* region) {
  return libibverbs::end(static_cast<ibv_mr*>(region->handle));
}

int prefetch(void* context, const pinwatch_region* region, const void* address, size_t length) {
  constexpr size_t kLargestPiece = size_t{1} << 30;
  const ibv_advise_mr_advice advice = (region->access & PINWATCH_LOCAL_WRITE) != 0
                                          ? IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE
                                          : IBV_ADVISE_MR_ADVICE_PREFETCH;
  for (size_t done = 0; done < length; done += kLargestPiece) {
    ibv_sge piece{address_of(address) + done,
                  static_cast<uint32_t>(std::min(length - done, kLargestPiece)), region->lkey};
    const int error = ibv_advise_mr(static_cast<Verbs*>(context)->domain, advice, 0, &piece, 1);
    if (error != 0) return -error;
  }
  return 0;
}

}  // namespace

bool fork_protection_is_on() {
  return remembered([] { return splits_a_mapping(); });
}

bool verbs_may_keep_pins() {
  return !fork_protection_is_on() || remembered([] { return says_unneeded(); });
}

// hugetlbfs takes advice only for whole huge pages.
void give_back_to_children(const pinwatch_region& region) {
  if (region.kind != PINWATCH_KIND_PINNED || region.memory != PINWATCH_MEMORY_HOST ||
      !fork_protection_is_on()) {
    return;
  }
  for (size_t unit = page_size(); unit <= kLargestHugePage; unit *= 2) {
    const Range pages = Range::clamped(address_of(region.address), region.length).aligned(unit);
    if (sys::call(SYS_madvise, pages.start, pages.size(), MADV_DOFORK) != -EINVAL) return;
  }
}

int Device::use_verbs(ibv_pd* pd, const Setup& setup) {
  if (pd == nullptr || pd->context == nullptr) return -EINVAL;
  if (libibverbs::reg_mr.get() == nullptr || libibverbs::is_of_other_copy(pd->context)) {
    return -ELIBACC;
  }
  // A caller that has asked for ODP gets it without a trial.
  const auto paging =
      setup.odp == PINWATCH_ODP_FALLBACK ? Verbs::Paging::kUntried : Verbs::Paging::kAllowed;
  auto* verbs = new (std::nothrow) Verbs{pd, setup.odp_transports, paging};
  if (verbs == nullptr) return -ENOMEM;
  verbs->device = libibverbs::attributes_of(pd->context);
  if (const uint64_t largest = verbs->device.orig_attr.max_mr_size) max_region_bytes = largest;
  max_regions = share_of_keys(static_cast<size_t>(verbs->device.orig_attr.max_mr));
  backend = {sizeof(pinwatch_backend),
             verbs,
             register_range,
             deregister,
             supports_odp,
             prefetch,
             verbs->device.odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT};
  protection_domain = pd;
  dmabuf = Export::kWantedOrElseAddress;
  may_keep_pins = verbs_may_keep_pins;
  close_backend = [](void* context) { delete static_cast<Verbs*>(context); };
  return 0;
}

}  // namespace pinwatch::cache
