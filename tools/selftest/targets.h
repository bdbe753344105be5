// The devices that the selftest can check.
#pragma once

#include <filesystem>
#include <memory>
#include <set>

#include "tools/selftest/device_run.h"
#include "tools/selftest/gpu/caching_reader.h"

namespace pinwatch::selftest {

// Each list comes from a child process, and has one part for each device. It throws CannotRun if
// there is none.
Result list_rdma_devices();
Result list_gpus();

// The name of an RDMA device may end in a colon and the number of a port.
void check_rdma_device(DeviceRun& run, const std::string& name);
void check_io_uring(DeviceRun& run);
// The first of the cards that can register the GPU's memory is used to read it.
void check_gpu(DeviceRun& run, int ordinal, const std::vector<std::string>& cards);

// An RDMA device as a reader of GPU memory.
std::unique_ptr<cuda::CachingReader> open_card_for_gpu(const std::string& name);

// The check of the preload, in the process that it has started.
Result check_under_the_preload(const std::string& name);

// The RDMA devices in sysfs. libibverbs leaves out those for which it has no provider or no access.
inline std::set<std::string> rdma_devices_of_the_kernel() {
  std::set<std::string> names;
  std::error_code none_is_loaded;
  for (const auto& entry :
       std::filesystem::directory_iterator("/sys/class/infiniband", none_is_loaded)) {
    names.insert(entry.path().filename());
  }
  return names;
}

}  // namespace pinwatch::selftest
