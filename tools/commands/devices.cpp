#include "tools/commands/devices.h"

#include "base/device_trials.h"
#include "base/libibverbs.h"
#include "runtime/settings.h"

namespace pinwatch::tool {
namespace {

const char* fault_of(device_trials::Result result) {
  if (result == device_trials::Result::kPassed) return "";
  return result == device_trials::Result::kWrongBytes ? "it moves wrong bytes"
                                                      : "it cannot be tried";
}

Device examine_device(ibv_device* handle) {
  Device device{handle->name};
  ibv_context* context = libibverbs::open_device.get()(handle);
  ibv_pd* domain = context != nullptr ? libibverbs::alloc_pd.get()(context) : nullptr;
  if (domain != nullptr) {
    const auto can_register = [&](void* address, size_t length) {
      ibv_mr* region = nullptr;
      return libibverbs::register_memory(domain, address, length, address_of(address),
                                         IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND,
                                         region) == 0 &&
             libibverbs::dereg_mr.get()(region) == 0;
    };
    const auto has_window = [&](ibv_mw_type type) {
      ibv_mw* window = ibv_alloc_mw(domain, type);
      return window != nullptr && ibv_dealloc_mw(window) == 0;
    };
    device.opens = true;
    device.odp = libibverbs::can_page(libibverbs::attributes_of(context), PINWATCH_TRANSPORT_RC,
                                      PINWATCH_LOCAL_WRITE) &&
                 can_register(&device, 1);
    if (device.odp) device.odp_fault = fault_of(device_trials::odp(handle));
    device.implicit_odp = device.odp && can_register(nullptr, SIZE_MAX);
    device.window_1 = has_window(IBV_MW_TYPE_1);
    device.window_2 = has_window(IBV_MW_TYPE_2);
    const char* const fault = Settings::from_environment().windows
                                  ? device_trials::fault_of_windows(context)
                                  : "PINWATCH_WINDOWS is 0";
    if (fault != nullptr) device.window_fault = fault;
    libibverbs::dealloc_pd.get()(domain);
  }
  if (context != nullptr) libibverbs::close_device.get()(context);
  return device;
}

}  // namespace

// The list lasts as long as the tool.
std::vector<Device> examine_devices() {
  auto* list = libibverbs::get_device_list.get();
  static ibv_device** const handles = list != nullptr ? list(nullptr) : nullptr;
  std::vector<Device> devices;
  for (ibv_device** next = handles; next != nullptr && *next != nullptr; ++next) {
    devices.push_back(examine_device(*next));
  }
  return devices;
}

}  // namespace pinwatch::tool
