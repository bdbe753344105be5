// The miss on GPU memory.
//
// A region lies within the allocations or mappings that the request touches, and so need not be
// whole pages: two small allocations can share a page, and each is freed by itself.
#include "cache/cache.h"
#include "trace/trace.h"

namespace pinwatch::cache {

// Empty for host memory.
Cache::GpuMemory Cache::find_gpu_memory(const Request& request) const {
  if (!setup_.caches_gpu_memory) return {};
  const GpuMemory gpu = notifier::gpu::find(request.bytes);
  if (gpu && !setup_.registers_as_asked) notifier::gpu::order_copies(request.bytes);
  return gpu;
}

// An unmodified program's allocation must not fail for memory that it has freed unseen.
bool Cache::may_keep_gpu_memory() const {
  return !setup_.registers_as_asked || !notifier::gpu::is_bypassed();
}

// The backend decides on a range with a hole, since one that is rounded up to whole pages can be
// registered. The driver moves the pages of managed memory with no event, which only ODP follows.
pinwatch_kind Cache::kind_for(const GpuMemory& gpu, const Request& request) const {
  if (!gpu.all_mapped || !may_keep_gpu_memory()) return PINWATCH_KIND_UNCACHED;
  if (gpu.kind != PINWATCH_MEMORY_CUDA_MANAGED) return PINWATCH_KIND_PINNED;
  return domains_.can_page(request.domains, request.access) ? PINWATCH_KIND_ODP
                                                            : PINWATCH_KIND_UNCACHED;
}

int Cache::build_on_gpu(Region& region, const Request& request, const GpuMemory& gpu, Plan plan,
                        bool cacheable) {
  const pinwatch_kind kind = kind_for(gpu, request);
  const Plan exact{request.bytes.pages().intersection(gpu.buffers), request.access,
                   request.bytes.size()};
  plan.pages = plan.pages.intersection(gpu.buffers);
  if (cacheable && kind != PINWATCH_KIND_UNCACHED) {
    if (plan != exact && notifier::gpu::arm(region, plan.pages) == 0 &&
        register_as(kind, region, request, plan, false) == 0) {
      return 0;
    }
    notifier::disarm(region);
    const bool is_armed = notifier::gpu::arm(region, exact.pages) == 0;
    const int error = is_armed ? register_as(kind, region, request, exact, true) : -EAGAIN;
    if (error == 0) return 0;
    notifier::disarm(region);
    if (is_armed && kind == PINWATCH_KIND_PINNED) return error;
  }
  if (cacheable) {
    trace::slowdown(kind == PINWATCH_KIND_PINNED ? trace::Reason::kChanging
                                                 : trace::Reason::kDeviceMemory);
  }
  return register_as(PINWATCH_KIND_UNCACHED, region, request, exact, true);
}

// For any memory. The first domain that wants a dma-buf exports it. No window can be bound to such
// a region.
int Cache::register_in(size_t domain, pinwatch_region& region, Descriptor& dmabuf) {
  if (region.memory == PINWATCH_MEMORY_CUDA && !setup_.registers_as_asked &&
      (region.access & PINWATCH_WINDOW_BIND) == 0 && domains_.device(domain).takes_dmabuf) {
    const Range extent = Range::clamped(address_of(region.address), region.length);
    if (!dmabuf.valid()) dmabuf = notifier::gpu::export_dmabuf(extent);
    region.dmabuf_fd = dmabuf.get();
    region.dmabuf_offset = extent.start % page_size();
  }
  const int error = domains_.keys(domain).register_range(region);
  region.dmabuf_fd = -1;
  return error;
}

}  // namespace pinwatch::cache
