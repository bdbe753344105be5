// In place of rdma/, for a machine that has no libibverbs and so cannot start a program that links
// it.
#include "tools/selftest/cannot_run.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {
namespace {

constexpr const char* kWhy = "libibverbs is not installed, or the selftest was built without it";

}  // namespace

Result list_rdma_devices() {
  Result list;
  for (const std::string& name : rdma_devices_of_the_kernel()) list.parts.push_back({.name = name});
  if (list.parts.empty()) throw CannotRun(kWhy);
  return list;
}

void check_rdma_device(DeviceRun& run, const std::string& /*name*/) {
  run.record({Verdict::kSkipped, kWhy, DeviceRun::kTransfer});
}

std::unique_ptr<cuda::CachingReader> open_card_for_gpu(const std::string& /*name*/) {
  throw CannotRun(kWhy);
}

Result check_under_the_preload(const std::string& /*name*/) { throw CannotRun(kWhy); }

}  // namespace pinwatch::selftest
