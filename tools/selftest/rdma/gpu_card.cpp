// An RDMA device that reads GPU memory, by an RDMA write to host memory.
#include <dlfcn.h>

#include "base/linux/descriptor.h"
#include "tools/selftest/gpu/memory.h"
#include "tools/selftest/rdma/rdma.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {
namespace {

class RdmaCard final : public cuda::CachingReader {
 public:
  explicit RdmaCard(const std::string& name) : device_(rdma::open(name)) {
    if (!device_->is_active()) throw CannotRun("it has no active port");
  }

  Cache open_cache() override { return Cache(device_->domain(), cuda::cache_options()); }

  // By a dma-buf, or else through the module nvidia-peermem.
  uint32_t pin(Range range) override {
    ibv_mr* region = register_dmabuf(range);
    if (region == nullptr) {
      region = ibv_reg_mr(device_->domain(), range.pointer(), range.size(), IBV_ACCESS_LOCAL_WRITE);
    }
    if (region == nullptr) {
      throw CannotRun(std::string("the card does not register this memory: ") +
                      std::strerror(errno));
    }
    regions_.emplace(region->lkey, loopback::Owned<ibv_mr>(region, ibv_dereg_mr));
    return region->lkey;
  }
  void unpin(uint32_t key) override { regions_.erase(key); }

  // A write that fails has not sent the right word either. The driver may end a registration
  // when its memory is freed.
  std::optional<uint32_t> read(uint32_t key, cuda::Address address) override {
    uint32_t word = 0;
    try {
      std::memcpy(&word, device_->send(pointer_to(address), sizeof(word), key).data(),
                  sizeof(word));
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::io_error) throw;
    }
    return word;
  }

 private:
  ibv_mr* register_dmabuf(Range range) {
    // rdma-core has it from version 34.
    auto* const function =
        reinterpret_cast<ibv_mr* (*)(ibv_pd*, uint64_t, size_t, uint64_t, int, int)>(
            dlsym(RTLD_DEFAULT, "ibv_reg_dmabuf_mr"));
    const Range pages = range.pages();
    int exported = -1;
    if (function == nullptr || !cuda::device_has(cuda::kHasDmaBuf) ||
        cuda::attribute(range.start, cuda::kIsManaged) != 0 ||
        cuda::call("cuMemGetHandleForAddressRange", &exported, pages.start, pages.size(), 1, 0) !=
            cuda::kSuccess) {
      return nullptr;
    }
    const Descriptor dmabuf(exported);
    return function(device_->domain(), range.start - pages.start, range.size(), range.start,
                    dmabuf.get(), IBV_ACCESS_LOCAL_WRITE);
  }

  std::shared_ptr<loopback::Verbs> device_;
  std::map<uint32_t, loopback::Owned<ibv_mr>> regions_;
};

}  // namespace

std::unique_ptr<cuda::CachingReader> open_card_for_gpu(const std::string& name) {
  return std::make_unique<RdmaCard>(name);
}

}  // namespace pinwatch::selftest
