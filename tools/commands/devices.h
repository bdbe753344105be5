// What `pinwatch doctor` finds out about each RDMA device.
#pragma once

#include <string>
#include <vector>

namespace pinwatch::tool {

struct Device {
  std::string name;
  bool opens = false;
  bool odp = false;
  // Why a cache does not fall back to the ODP that the device has. Empty if it does.
  std::string odp_fault{};
  bool implicit_odp = false;
  bool window_1 = false;
  bool window_2 = false;
  // Why the preload binds no windows for registrations with remote rights. Empty if it does.
  std::string window_fault{};
};

#ifdef PINWATCH_HAS_VERBS_HEADERS
inline constexpr bool kBuiltWithVerbs = true;
std::vector<Device> examine_devices();
#else
inline constexpr bool kBuiltWithVerbs = false;
inline std::vector<Device> examine_devices() { return {}; }
#endif

}  // namespace pinwatch::tool
