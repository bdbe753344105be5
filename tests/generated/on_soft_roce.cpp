#include <mutex>
#include <stdexcept>

#include "examples/loopback/verbs.h"
#include "tests/generated/device.h"

namespace pinwatch::test::device {
namespace {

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

}  // namespace pinwatch::test::device
