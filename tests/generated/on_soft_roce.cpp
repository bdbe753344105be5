#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <stdexcept>

#include "examples/loopback/verbs.h"
#include "tests/generated/device.h"

namespace pinwatch::test::device {
namespace {

std::atomic<uint32_t> registrations{0};

loopback::Verbs& verbs() {
  static const std::unique_ptr<loopback::Verbs> opened = loopback::Verbs::open();
  if (opened == nullptr) throw std::runtime_error("no RDMA device");
  return *opened;
}

}  // namespace

ibv_pd* domain() { return verbs().domain(); }

std::string send(const void* address, size_t length, uint32_t key) {
  static std::mutex one_at_a_time;
  const std::lock_guard guard(one_at_a_time);
  return verbs().send(address, length, key);
}

uint32_t number_of(const ibv_mr& /*newest*/) { return registrations; }

// The provider calls this function of libibverbs for each registration. The keys give no count,
// because Linux 5.10 uses the number of the last one again once that has ended.
extern "C" [[gnu::visibility("default")]] int ibv_cmd_reg_mr(ibv_pd* pd, void* address,
                                                             size_t length, uint64_t iova,
                                                             int access, void* region,
                                                             void* command, size_t command_size,
                                                             void* response, size_t response_size) {
  static const auto real = reinterpret_cast<decltype(&ibv_cmd_reg_mr)>(dlsym(RTLD_NEXT, __func__));
  const int error = real(pd, address, length, iova, access, region, command, command_size, response,
                         response_size);
  if (error == 0) ++registrations;
  return error;
}

}  // namespace pinwatch::test::device
