// The libfabric backend. PROVIDER names a real provider, and ADDRESSES has one for each domain.
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <sstream>

#include "tests/engines/rig.h"

namespace pinwatch::test {
namespace {

using Info = std::unique_ptr<fi_info, void (*)(fi_info*)>;

void check(long result, const char* what) {
  errno = static_cast<int>(-result);
  must(result >= 0, what);
}

// An endpoint that writes to itself.
class Port {
 public:
  explicit Port(fi_info& offered) : info(offered) {
    fi_cq_attr queue{};
    queue.format = FI_CQ_FORMAT_CONTEXT;
    fi_av_attr table{};
    table.type = FI_AV_TABLE;
    std::array<char, 256> name{};
    size_t length = name.size();
    check(fi_fabric(info.fabric_attr, &fabric_, nullptr), "fi_fabric");
    check(fi_domain(fabric_, &info, &domain, nullptr), "fi_domain");
    check(fi_cq_open(domain, &queue, &completions_, nullptr), "fi_cq_open");
    check(fi_av_open(domain, &table, &addresses_, nullptr), "fi_av_open");
    check(fi_endpoint(domain, &info, &endpoint, nullptr), "fi_endpoint");
    check(fi_ep_bind(endpoint, &completions_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    check(fi_ep_bind(endpoint, &addresses_->fid, 0), "fi_ep_bind");
    check(fi_enable(endpoint), "fi_enable");
    check(fi_getname(&endpoint->fid, name.data(), &length), "fi_getname");
    check(fi_av_insert(addresses_, name.data(), 1, &self_, 0, nullptr), "fi_av_insert");
  }
  ~Port() {
    // The domain cannot be closed while it has a region.
    for (fid* part :
         {&endpoint->fid, &addresses_->fid, &completions_->fid, &domain->fid, &fabric_->fid}) {
      EXPECT_EQ(fi_close(part), 0);
    }
  }
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;

  // Whether the write completed without an error.
  bool write(void* source, size_t length, void* descriptor, uint64_t target, uint64_t key) {
    const iovec local{source, length};
    const fi_rma_iov remote{target, length, key};
    const fi_msg_rma message{&local, &descriptor, 1, self_, &remote, 1, nullptr, 0};
    ssize_t result = 0;
    const auto is_settled = [&] { return result != -FI_EAGAIN; };
    eventually([&] {
      fi_cq_read(completions_, nullptr, 0);
      return result = fi_writemsg(endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE),
             is_settled();
    });
    check(result, "fi_writemsg");
    fi_cq_entry entry{};
    must(eventually([&] { return result = fi_cq_read(completions_, &entry, 1), is_settled(); }),
         "fi_cq_read");
    return result == 1;
  }

  fi_info& info;
  fid_domain* domain = nullptr;
  fid_ep* endpoint = nullptr;

 private:
  fid_fabric* fabric_ = nullptr;
  fid_cq* completions_ = nullptr;
  fid_av* addresses_ = nullptr;
  fi_addr_t self_ = 0;
};

class Libfabric : public testing::Test {
 protected:
  explicit Libfabric(fi_threading model = FI_THREAD_SAFE)
      : threading(model),
        rig(0, 2, options_with(model == FI_THREAD_SAFE ? 0 : PINWATCH_MANUAL_PROGRESS)) {}

  void SetUp() override {
    const char* const provider = std::getenv("PROVIDER");
    const char* const addresses = std::getenv("ADDRESSES");
    const Info hints(fi_allocinfo(), fi_freeinfo);
    hints->fabric_attr->prov_name = strdup(provider != nullptr ? provider : "tcp;ofi_rxm");
    hints->ep_attr->type = FI_EP_RDM;
    hints->caps = FI_RMA;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->domain_attr->threading = threading;
    // Without these, tcp takes offsets and the caller's keys.
    if (provider != nullptr) {
      hints->domain_attr->mr_mode =
          FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    }
    std::istringstream list(addresses != nullptr ? addresses : "127.0.0.1");
    for (std::string address; list >> address;) {
      fi_info* found = nullptr;
      if (fi_getinfo(FI_VERSION(1, 17), address.c_str(), nullptr, FI_SOURCE, hints.get(), &found) !=
          0) {
        GTEST_SKIP() << "libfabric finds no domain of " << hints->fabric_attr->prov_name;
      }
      found->domain_attr->threading = threading;  // a provider may have offered more
      const Port& port = ports.emplace_back(*offered.emplace_back(found, fi_freeinfo));
      std::printf("%s on %s, with mr_mode %#x\n", found->fabric_attr->prov_name,
                  found->domain_attr->name, static_cast<unsigned>(found->domain_attr->mr_mode));
      ASSERT_EQ(pinwatch_add_domain_libfabric(rig, port.domain, found, port.endpoint),
                ports.size() - 1);
    }
  }

  bool write(size_t domain, const pinwatch_piece& from, const pinwatch_piece& to) {
    const pinwatch_key& key = to.keys[domain];
    return ports[domain].write(from.address, from.length, from.keys[domain].descriptor,
                               address_of(to.address) - key.base, key.rkey);
  }

  std::vector<Info> offered;
  std::deque<Port> ports;
  const fi_threading threading;
  Rig rig;
  const Chunks source{3};
  const Chunks target{3};
};

TEST_F(Libfabric, EachDomainMovesTheRightBytesAlsoAfterBothBuffersAreMappedAgain) {
  constexpr size_t kSkipped = 100;
  const size_t bytes = source.bytes() - kSkipped;
  uint32_t number = 0;
  for (int round = 0; round < 4; ++round) {
    for (size_t domain = 0; domain < ports.size(); ++domain) {
      std::generate(source.at(), source.at(3),
                    [&] { return static_cast<char>(++number * 2654435761U >> 24); });
      ASSERT_EQ(rig.start(source.at() + kSkipped, bytes), 0);
      const Held from(rig);
      const Held to(rig, target.at() + kSkipped, bytes, kAll, 0, PINWATCH_REMOTE_WRITE);
      ASSERT_TRUE(from.pieces().size() == 3 && to.pieces().size() == 3)
          << from.status << " " << to.status;
      for (size_t piece = 0; piece < 3; ++piece) {
        ASSERT_TRUE(write(domain, from.pieces()[piece], to.pieces()[piece]));
      }
      EXPECT_EQ(std::memcmp(source.at() + kSkipped, target.at() + kSkipped, bytes), 0);
    }
    if (round == 0) continue;
    for (const Chunks* buffer : {&source, &target}) {
      munmap(buffer->at(1), kChunk);
      map_again(buffer->at(1), kChunk);
    }
  }
  EXPECT_EQ(rig.stats().registrations, (6 + 2 + 2) * ports.size());
}

// A provider's own cache would keep it working.
TEST_F(Libfabric, AKeyStopsWorkingWhenItIsDeregistered) {
  const Held from(rig, source.at(), kPage);
  Held to(rig, target.at(), kPage, kAll, 0, PINWATCH_REMOTE_WRITE);
  ASSERT_TRUE(write(0, from.lease.first, to.lease.first));
  const pinwatch_key key = to.lease.first.keys[0];
  to.release();
  ASSERT_EQ(pinwatch_flush(rig), 0);
  *source.at() = 1;
  EXPECT_FALSE(ports[0].write(source.at(), kPage, from.lease.first.keys[0].descriptor,
                              address_of(target.at()) - key.base, key.rkey));
  EXPECT_EQ(*target.at(), 0);
}

struct LibfabricForOneThread : Libfabric {
  LibfabricForOneThread() : Libfabric(FI_THREAD_DOMAIN) {}
};

TEST_F(LibfabricForOneThread, MovesTheRightBytesAndProgressDeregisters) {
  for (const char letter : {'a', 'b', 'c'}) {
    std::memset(source.at(), letter, kPage);
    {
      const Held from(rig, source.at(), kPage);
      const Held to(rig, target.at(), kPage, kAll, 0, PINWATCH_REMOTE_WRITE);
      ASSERT_TRUE(write(0, from.lease.first, to.lease.first));
    }
    EXPECT_EQ(std::string(target.at(), kPage), std::string(kPage, letter));
    for (char* page : {source.at(), target.at()}) map(page, kPage, kAnonymous | MAP_FIXED);
    EXPECT_TRUE(
        eventually([&] { return pinwatch_progress(rig) == 0 && rig.stats().regions == 0; }));
  }
}

}  // namespace
}  // namespace pinwatch::test
