// The variables of a job's environment that turn caching or protection off.
#pragma once

#include <array>
#include <cstdlib>
#include <string_view>

namespace pinwatch::tool {

struct Switch {
  const char* name;
  bool (*is_set_off)(std::string_view value);  // the value is not empty
  std::string_view effect;
  // The middleware whose own registration cache it turns off, if that is its effect.
  std::string_view cache_of{};

  // Null unless the variable turns something off in this process.
  [[nodiscard]] const char* value() const {
    const char* const text = std::getenv(name);
    return text != nullptr && *text != '\0' && is_set_off(text) ? text : nullptr;
  }
};

namespace values {

constexpr bool any(std::string_view /*value*/) { return true; }
constexpr bool no(std::string_view value) {
  return value == "0" || value == "off" || value == "OFF" || value.find_first_of("nNfF") == 0;
}
constexpr bool yes(std::string_view value) {
  return value == "1" || value == "on" || value == "ON" || value.find_first_of("yY") == 0 ||
         value == "true" || value == "TRUE";
}

}  // namespace values

inline constexpr std::string_view kForkProtection =
    "It turns on libibverbs' fork protection. Unless that library finds it needless, the preload "
    "then caches nothing. From Linux 5.13 it is not needed.";
inline constexpr std::string_view kChecksEachKey =
    "Each registration needs a key of its own, so the preload caches nothing.";
inline constexpr std::string_view kCacheIsOff =
    "The middleware then registers for each message, and only the preload can save any of that.";

inline constexpr auto kSwitches = std::to_array<Switch>({
    {"PINWATCH_SOURCES",
     [](std::string_view value) { return value != "both" && value != "module"; },
     "It turns an event source off, so more unmaps go unseen or less memory is cached."},
    {"PINWATCH_PROTECT", [](std::string_view value) { return value == "report"; },
     "The preload then caches nothing, revokes no key, and leaves each middleware's cache alone."},
    {"PINWATCH_ADAPTERS",
     [](std::string_view value) {
       const auto lacks = [&](std::string_view name) {
         return value.find(name) == std::string_view::npos;
       };
       return value != "all" &&
              (lacks("libfabric") || lacks("ucx") || lacks("openmpi") || lacks("ummunotify"));
     },
     "The cache of a middleware that it leaves out is not protected."},
    {"PINWATCH_WINDOWS", values::no, "Each registration with remote rights reaches the kernel."},
    {"PINWATCH_LINGER", values::yes, "A remote key goes on working after ibv_dereg_mr."},
    {"PINWATCH_CHECK_KEYS", values::yes, kChecksEachKey},
    {"PINWATCH_SANITIZE", values::yes, kChecksEachKey},
    {"RDMAV_FORK_SAFE", values::any, kForkProtection},
    {"IBV_FORK_SAFE", values::any, kForkProtection},
    {"FI_FORK_UNSAFE", values::yes, kForkProtection},
    {"FI_EFA_FORK_SAFE", values::yes, kForkProtection},
    {"UCX_IB_FORK_INIT", values::yes, kForkProtection},
    {"FI_MR_CACHE_MONITOR", [](std::string_view value) { return value != "disabled"; },
     "libfabric then keeps a monitor of its own, and pinwatch does not protect its cache."},
    {"FI_MR_CACHE_MONITOR", [](std::string_view value) { return value == "disabled"; }, kCacheIsOff,
     "libfabric"},
    {"FI_MR_CACHE_MAX_COUNT", values::no, kCacheIsOff, "libfabric"},
    {"UCX_RCACHE_ENABLE", values::no, kCacheIsOff, "UCX"},
    {"UCX_MEM_EVENTS", values::no, kCacheIsOff, "UCX"},
    {"UCX_IB_REG_METHODS",
     [](std::string_view value) { return value.find("rcache") == std::string_view::npos; },
     kCacheIsOff, "UCX"},
    {"OMPI_MCA_mpi_leave_pinned", values::no, kCacheIsOff, "Open MPI"},
    {"OMPI_MCA_opal_leave_pinned", values::no, kCacheIsOff, "Open MPI"},
});
static_assert(kSwitches.size() <= 32, "Process::switches has a bit for each");

}  // namespace pinwatch::tool
