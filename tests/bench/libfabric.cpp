// libfabric's cache, through its verbs provider. FI_MR_CACHE_MONITOR chooses the monitor.
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

#include "tests/bench/idle_verbs.h"
#include "tests/bench/workloads.h"

namespace pinwatch::bench {
namespace {

class Libfabric {
 public:
  using Lease = fid_mr*;
  static inline uint64_t& registrations = idle_verbs_registrations;

  Libfabric() {
    // Datagram endpoints need no address from the connection manager.
    fi_info* hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("verbs");
    hints->ep_attr->type = FI_EP_DGRAM;
    hints->mode = ~uint64_t{0};
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    if (fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints, &info_) != 0 ||
        fi_fabric(info_->fabric_attr, &fabric_, nullptr) != 0 ||
        fi_domain(fabric_, info_, &domain_, nullptr) != 0) {
      cannot_run("libfabric's verbs provider does not open");
    }
    fi_freeinfo(hints);
  }
  ~Libfabric() {
    fi_close(&domain_->fid);
    fi_close(&fabric_->fid);
    fi_freeinfo(info_);
  }
  Libfabric(const Libfabric&) = delete;
  Libfabric& operator=(const Libfabric&) = delete;

  void acquire(void* address, size_t bytes, Lease& lease) {
    if (fi_mr_reg(domain_, address, bytes, FI_SEND | FI_RECV, 0, 0, 0, &lease, nullptr) != 0) {
      cannot_run("fi_mr_reg failed");
    }
  }
  static void release(Lease& lease) { fi_close(&lease->fid); }

 private:
  fi_info* info_ = nullptr;
  fid_fabric* fabric_ = nullptr;
  fid_domain* domain_ = nullptr;
};

}  // namespace
}  // namespace pinwatch::bench

extern "C" int run(int argc, char** argv) {
  return pinwatch::bench::Workloads<pinwatch::bench::Libfabric>::main(argc, argv);
}
