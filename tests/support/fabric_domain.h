// A domain of libfabric's verbs provider, which has its cache. See idle_verbs.h.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

#include <cstdlib>
#include <cstring>

namespace pinwatch::test {

class FabricDomain {
 public:
  FabricDomain() {
    // Datagram endpoints need no address from the connection manager.
    setenv("FI_VERBS_DGRAM_USE_NAME_SERVER", "0", 1);
    fi_info* hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("verbs");
    hints->ep_attr->type = FI_EP_DGRAM;
    hints->mode = ~uint64_t{0};
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    if (fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints, &info_) == 0 &&
        fi_fabric(info_->fabric_attr, &fabric_, nullptr) == 0) {
      fi_domain(fabric_, info_, &domain_, nullptr);
    }
    fi_freeinfo(hints);
  }
  ~FabricDomain() {
    if (domain_ != nullptr) fi_close(&domain_->fid);
    if (fabric_ != nullptr) fi_close(&fabric_->fid);
    fi_freeinfo(info_);
  }
  FabricDomain(const FabricDomain&) = delete;
  FabricDomain& operator=(const FabricDomain&) = delete;

  [[nodiscard]] bool is_open() const { return domain_ != nullptr; }

  int register_buffer(void* address, size_t bytes, fid_mr*& region) const {
    return fi_mr_reg(domain_, address, bytes, FI_SEND | FI_RECV, 0, 0, 0, &region, nullptr);
  }

 private:
  fi_info* info_ = nullptr;
  fid_fabric* fabric_ = nullptr;
  fid_domain* domain_ = nullptr;
};

}  // namespace pinwatch::test
