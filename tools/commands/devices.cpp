#include "tools/commands/devices.h"

#include "base/libibverbs.h"
#include "base/odp_trial.h"

namespace pinwatch::tool {
namespace {

const char* fault_of(odp_trial::Result result) {
  if (result == odp_trial::Result::kPassed) return "";
  return result == odp_trial::Result::kWrongBytes ? "it moves wrong bytes" : "it cannot be tried";
}

Device examine_device(ibv_device* handle) {
  static constinit auto open = PINWATCH_LAZY(libibverbs::kLibrary, ibv_open_device);
  static constinit auto make_domain = PINWATCH_LAZY(libibverbs::kLibrary, ibv_alloc_pd);
  Device device{handle->name};
  ibv_context* context = open.get()(handle);
  ibv_pd* domain = context != nullptr ? make_domain.get()(context) : nullptr;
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
    if (device.odp) device.odp_fault = fault_of(odp_trial::run(handle));
    device.implicit_odp = device.odp && can_register(nullptr, SIZE_MAX);
    device.window_1 = has_window(IBV_MW_TYPE_1);
    device.window_2 = has_window(IBV_MW_TYPE_2);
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
