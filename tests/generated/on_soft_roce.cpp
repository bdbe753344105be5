#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "examples/loopback/verbs.h"
#include "tests/generated/device.h"
#include "tests/support/memory.h"

namespace pinwatch::test::device {
namespace {

std::atomic<size_t> registrations{0};
// A thread that waited for another to initialize a local static would get EAGAIN in errno.
void* const next_reg_mr = dlsym(RTLD_NEXT, "ibv_cmd_reg_mr");

}  // namespace

ibv_pd* open_domain() {
  const loopback::Verbs* const opened = loopback::Verbs::open().release();
  if (opened == nullptr) throw std::runtime_error("no RDMA device");
  return opened->domain();
}

// The sink is registered once, so that the count does not depend on where malloc would put it.
std::string send(const void* address, size_t length, uint32_t key) {
  static std::mutex one_at_a_time;
  const std::lock_guard guard(one_at_a_time);
  constexpr int kRights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  static const ibv_mr* const sink = ibv_reg_mr(domain(), map(nullptr, kMiB), kMiB, kRights);
  std::memset(sink->addr, 0, length);
  const ibv_wc_status status = loopback::Link(domain()).far.write(
      {address_of(address), static_cast<uint32_t>(length), key}, sink->addr, sink->rkey);
  if (status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(status));
  return {static_cast<const char*>(sink->addr), length};
}

size_t kernel_registrations() { return registrations; }

// The provider calls this function of libibverbs for each registration. The keys give no count,
// because Linux 5.10 uses the number of the last one again once that has ended.
extern "C" [[gnu::visibility("default")]] int ibv_cmd_reg_mr(ibv_pd* pd, void* address,
                                                             size_t length, uint64_t iova,
                                                             int access, void* region,
                                                             void* command, size_t command_size,
                                                             void* response, size_t response_size) {
  const auto real = reinterpret_cast<decltype(&ibv_cmd_reg_mr)>(next_reg_mr);
  const int error = real(pd, address, length, iova, access, region, command, command_size, response,
                         response_size);
  if (error == 0) ++registrations;
  return error;
}

}  // namespace pinwatch::test::device
