// A libfabric domain that is as strict as the source of the provider that it is named after. It
// registers nothing. It says what a peer could do with each key.
#pragma once

#include <gtest/gtest.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "base/range.h"

namespace pinwatch::test {

class SimulatedFabric {
 public:
  static constexpr uint64_t kRemote = FI_REMOTE_READ | FI_REMOTE_WRITE;
  static constexpr uint64_t kWideKey = 0xabcd00000000;

  enum class Provider {
    kPlain,      // as fi_mr(3) describes it, with the caller's keys
    kVerbs,      // under rxm, with its cache on. A key is given out again, as on mlx5.
    kOlderEfa,   // up to libfabric 2.4
    kEfa,        // from 2.5
    kEfaDirect,  // from 2.5
    kCxi,
  };
  using enum Provider;

  explicit SimulatedFabric(Provider provider) : provider_(provider) {
    constexpr int kBasic = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    const auto [name, mode] = [&]() -> std::pair<const char*, int> {
      if (provider == kPlain) return {"plain", 0};
      if (provider == kVerbs) return {"verbs;ofi_rxm", kBasic};
      if (provider == kCxi) return {"cxi", FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY};
      return {"efa", kBasic | FI_MR_HMEM};
    }();
    info->fabric_attr->prov_name = strdup(name);
    info->domain_attr->mr_mode = mode;
    info->domain_attr->threading = FI_THREAD_SAFE;
    domain.fid = {FI_CLASS_DOMAIN, this, &domain_calls_};
    domain.mr = &registration_calls_;
    domain_calls_.control = [](fid* of, int command, void* argument) {
      return static_cast<SimulatedFabric*>(of->context)->control(command, argument);
    };
    registration_calls_.regattr = [](fid* of, const fi_mr_attr* asked, uint64_t flags,
                                     fid_mr** opened) {
      return static_cast<SimulatedFabric*>(of->context)->open(*asked, flags, *opened);
    };
    region_calls_.bind = [](fid* of, fid* to, uint64_t) { return owner(of).bind(region(of), to); };
    region_calls_.control = [](fid* of, int command, void*) {
      return command == FI_ENABLE ? owner(of).enable(region(of)) : -FI_EINVAL;
    };
    region_calls_.close = [](fid* of) { return owner(of).close(region(of)); };
  }
  ~SimulatedFabric() { fi_freeinfo(info); }
  SimulatedFabric(const SimulatedFabric&) = delete;
  SimulatedFabric& operator=(const SimulatedFabric&) = delete;

  // FI_REMOTE_READ, FI_REMOTE_WRITE, both or neither.
  uint64_t rights_of_a_peer(uint64_t key) {
    const std::lock_guard guard(mutex_);
    return keys_.contains(key) ? keys_[key] : 0;
  }

  fi_info* info = fi_allocinfo();
  fid_domain domain{};
  fid_ep endpoint{};

  // What a test may set.
  uint64_t card_can = FI_READ | FI_WRITE;
  size_t most_regions = SIZE_MAX;
  int keys_in_use = 0;
  char failing = 0;  // one of the steps

  // What the domain has seen.
  std::string steps;  // 'r'egister, 'b'ind, 'e'nable and 'c'lose
  uint64_t access = 0;
  int refusals = 0;
  fi_mr_attr attributes{};
  struct DmaBuf {
    int descriptor = -1;
    uint64_t offset = 0;
    size_t length = 0;
    char* base = nullptr;
  } dmabuf;

 private:
  struct Region : fid_mr {
    uint64_t rights = 0;
    bool is_bound = false;
    bool outlives_close = false;
    bool is_freed = false;
  };

  static Region& region(fid* of) { return *static_cast<Region*>(reinterpret_cast<fid_mr*>(of)); }
  static SimulatedFabric& owner(fid* of) { return *static_cast<SimulatedFabric*>(of->context); }

  [[nodiscard]] bool has(int mode) const { return (info->domain_attr->mr_mode & mode) != 0; }
  [[nodiscard]] bool is_efa() const { return provider_ >= kOlderEfa && provider_ <= kEfaDirect; }

  int step(char name) {
    steps += name;
    return name == failing ? -FI_EOPBADSTATE : 0;
  }

  int refuse(int error) {
    ++refusals;
    return error;
  }

  // cxi's FI_OPT_CXI_SET_PROV_KEY_CACHE
  int control(int command, void* argument) {
    if (provider_ != kCxi || command != -(0xccc << 16) + 7 || !has(FI_MR_PROV_KEY)) {
      return -FI_EINVAL;
    }
    caches_keys_ = *static_cast<bool*>(argument);
    return 0;
  }

  int open(const fi_mr_attr& asked, uint64_t flags, fid_mr*& opened) {
    constexpr uint64_t kNoCache = uint64_t{1} << 60;
    const std::lock_guard guard(mutex_);
    constexpr uint64_t kDmaBuf = uint64_t{1} << 40;
    attributes = asked;
    dmabuf = {};
    if ((flags & kDmaBuf) != 0) dmabuf = *pointer_to<DmaBuf>(address_of(asked.mr_iov));
    flags &= ~kDmaBuf;
    const bool has_cache = provider_ == kVerbs || provider_ == kOlderEfa;
    if ((flags & ~(has_cache ? kNoCache : 0)) != 0) return refuse(-FI_EBADFLAGS);
    const uint64_t needs = ((asked.access & (FI_READ | FI_REMOTE_READ)) != 0 ? FI_READ : 0) |
                           ((asked.access & (FI_WRITE | FI_REMOTE_WRITE)) != 0 ? FI_WRITE : 0);
    if (provider_ == kEfaDirect && (needs & ~card_can) != 0) return refuse(-FI_EOPNOTSUPP);
    if (keys_in_use-- > 0) return -FI_ENOKEY;
    if (live_ == most_regions) return -FI_ENOSPC;
    if (const int error = step('r')) return error;
    access = asked.access;
    Region& made = regions_.emplace_back();
    made.fid = {FI_CLASS_MR, this, &region_calls_};
    made.mem_desc = this;
    made.key = has(FI_MR_PROV_KEY) ? FI_KEY_NOTAVAIL : asked.requested_key;
    made.rights = provider_ == kVerbs ? kRemote : access & kRemote;
    if (is_efa() && (access & FI_SEND) != 0) made.rights |= FI_REMOTE_READ;
    made.outlives_close = has_cache && flags == 0;
    if (!has(FI_MR_ENDPOINT)) give_key(made);
    ++live_;
    opened = &made;
    return 0;
  }

  void give_key(Region& made) {
    if (provider_ == kVerbs || is_efa()) {
      for (made.key = 1; keys_.contains(made.key);) ++made.key;
    } else if (has(FI_MR_PROV_KEY)) {
      made.key = kWideKey + regions_.size();
    }
    keys_[made.key] = made.rights;
  }

  int bind(Region& bound, const fid* to) {
    const std::lock_guard guard(mutex_);
    bound.is_bound = to == &endpoint.fid;
    return bound.is_bound ? step('b') : -FI_EINVAL;
  }

  // On cxi, a region with remote rights is enabled and closed through its endpoint's queues.
  void drive_endpoint(const Region& driven) const {
    const bool has_lock = info->domain_attr->threading != FI_THREAD_COMPLETION;
    EXPECT_TRUE(has_lock || !driven.is_bound || driven.rights == 0 ||
                std::this_thread::get_id() == programs_thread_)
        << "a second thread drives an endpoint that has no lock";
  }

  int enable(Region& enabled) {
    const std::lock_guard guard(mutex_);
    if (!enabled.is_bound) return -FI_EINVAL;
    if (const int error = step('e')) return error;
    drive_endpoint(enabled);
    if (enabled.rights == 0) return 0;
    enabled.outlives_close = has(FI_MR_PROV_KEY) && caches_keys_;
    give_key(enabled);
    return 0;
  }

  // efa and rxm free the region also when the card refuses.
  int close(Region& closed) {
    const std::lock_guard guard(mutex_);
    EXPECT_FALSE(closed.is_freed) << "a region is closed twice";
    drive_endpoint(closed);
    const int error = step('c');
    if (error != 0 && provider_ != kVerbs && !is_efa()) return error;
    closed.is_freed = true;
    --live_;
    if (!closed.outlives_close) keys_.erase(closed.key);
    return error;
  }

  const Provider provider_;
  const std::thread::id programs_thread_ = std::this_thread::get_id();
  fi_ops domain_calls_{};
  fi_ops_mr registration_calls_{};
  fi_ops region_calls_{};
  std::mutex mutex_;
  std::deque<Region> regions_;
  std::map<uint64_t, uint64_t> keys_;
  size_t live_ = 0;
  bool caches_keys_ = true;
};

}  // namespace pinwatch::test
