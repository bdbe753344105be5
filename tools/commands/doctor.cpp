// `pinwatch doctor`: tries what pinwatch needs of this machine, and says how to get what is
// missing.
#include <fmt/format.h>
#include <infiniband/verbs.h>
#include <linux/io_uring.h>
#include <pinwatch/pinwatch.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "base/libibverbs.h"
#include "base/mappings.h"
#include "base/nvidia_hmm.h"
#include "base/userfaultfd.h"
#include "runtime/settings.h"
#include "tools/commands/commands.h"
#include "tools/commands/program.h"
#include "tools/failure.h"
#include "tools/output/text.h"

namespace pinwatch::tool {

namespace {

struct Check {
  std::string name;
  bool ok;
  std::string found;
  std::string advice;  // for when it is not
};

struct Device {
  std::string name;
  bool opens = false;
  bool odp = false;
  bool implicit_odp = false;
  bool window_1 = false;
  bool window_2 = false;
};

struct Examination {
  int features = 0;  // of a process under the preload
  std::vector<Check> checks;
  std::vector<Device> devices;
};

constexpr int kNoFeatures = 100;

int features_under_the_preload() {
  const PreloadPath preload;
  Program trial({"/proc/self/exe", "doctor", "--features"},
                {{"LD_PRELOAD", preload.with_the_others()}});
  std::optional<int> status;
  while (!status) status = trial.wait_for(std::chrono::milliseconds(100));
  if (!WIFEXITED(*status) || WEXITSTATUS(*status) >= kNoFeatures) {
    throw Failure(kToolFailed, "the library does not start on this machine");
  }
  return WEXITSTATUS(*status);
}

Check check_hooks(int features, const Settings& settings) {
  if ((features & PINWATCH_HAS_HOOKS) != 0) return {"hooks", true, "in effect", ""};
  if (!settings.hooks) return {"hooks", false, "turned off", "Unset PINWATCH_SOURCES."};
  return {"hooks", false, "not in effect",
          "Use glibc's malloc, jemalloc, mimalloc or tcmalloc, and take other interposers out of "
          "LD_PRELOAD."};
}

Check check_kernel(int features, const Settings& settings) {
  if ((features & PINWATCH_HAS_KERNEL) != 0) return {"userfaultfd", true, "reports unmaps", ""};
  if (!settings.kernel) return {"userfaultfd", false, "turned off", "Unset PINWATCH_SOURCES."};
  if (settings.kernel_by_default && gpu_shares_page_tables()) {
    return {"userfaultfd", false, "left off beside NVIDIA's HMM",
            "If no GPU kernel uses malloc memory, set PINWATCH_SOURCES=both."};
  }
  if (!sys::kernel_is_at_least(5, 15)) {
    return {"userfaultfd", false, "too old to be trusted", "Use Linux 5.15 or later."};
  }
  const Descriptor trial = userfaultfd::open();
  if (trial.valid()) {
    return {"userfaultfd", false, "its reader cannot start", "Allow threads and close_range."};
  }
  return {"userfaultfd", false, "refused",
          "Allow the userfaultfd system call in the container's seccomp profile, or give access to "
          "/dev/userfaultfd."};
}

Check check_memlock() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return {"memlock", limit.rlim_cur >= size_t{64} << 20,
          limit.rlim_cur == RLIM_INFINITY ? "unlimited" : format_bytes(limit.rlim_cur),
          "The caches keep three quarters of that pinned. Raise it, with ulimit -l, memlock in "
          "limits.conf or LimitMEMLOCK= in a systemd unit."};
}

Check check_io_uring() {
  io_uring_params parameters{};
  const Descriptor ring(sys::status(SYS_io_uring_setup, 1, &parameters));
  char byte = 0;
  const iovec buffer{&byte, 1};
  const int error = ring.valid() ? sys::status(SYS_io_uring_register, ring.get(),
                                               IORING_REGISTER_BUFFERS, &buffer, 1)
                                 : ring.get();
  return {"io_uring", error == 0, error == 0 ? "registers buffers" : std::strerror(-error),
          "Only the io_uring backend needs it. Allow its system calls, and set "
          "kernel.io_uring_disabled to 0."};
}

Check check_mappings() {
  Mapping mapping;
  if (MappingReader().find(0, mapping) != 0) {
    return {"mappings", false, "unknown, so nothing is cached", "Mount /proc."};
  }
  const bool queries = sys::kernel_is_at_least(6, 11);
  return {"mappings", queries, queries ? "queried one at a time" : "read as text",
          "The first misses in a mapping are faster from Linux 6.11, above all in one of a file."};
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
    device.implicit_odp = device.odp && can_register(nullptr, SIZE_MAX);
    device.window_1 = has_window(IBV_MW_TYPE_1);
    device.window_2 = has_window(IBV_MW_TYPE_2);
    libibverbs::dealloc_pd.get()(domain);
  }
  if (context != nullptr) libibverbs::close_device.get()(context);
  return device;
}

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

Examination examine() {
  const auto settings = Settings::from_environment();
  if (settings.error != nullptr) throw Failure(kBadUsage, settings.error);
  const int features = features_under_the_preload();
  const bool membarrier = (features & PINWATCH_HAS_MEMBARRIER) != 0;
  return {features,
          {check_hooks(features, settings),
           check_kernel(features, settings),
           {"membarrier", membarrier,
            membarrier ? "a hit needs no fence" : "refused, so each hit takes a fence",
            "Allow the membarrier system call in the container's seccomp profile."},
           check_mappings(),
           check_memlock(),
           check_io_uring()},
          examine_devices()};
}

struct ModeText {
  const char* name;
  const char* meaning;
};

ModeText describe_mode(int features) {
  const bool hooks = (features & PINWATCH_HAS_HOOKS) != 0;
  if ((features & PINWATCH_HAS_KERNEL) == 0) {
    return hooks ? ModeText{"hooks",
                            "Unmaps by raw system call go unseen, and a buffer that glibc has "
                            "freed is "
                            "registered again."}
                 : ModeText{
                       "none",
                       "Memory is paged on demand where the device can, and otherwise not cached."};
  }
  if (!hooks) return {"kernel", "Every hit makes a system call, and files are not cached."};
  return {"both", (features & PINWATCH_ALWAYS_PROBES) != 0
                      ? "That is the best. With PINWATCH_STRICT every hit makes a system call."
                      : "That is the best: a hit makes no system call, and raw unmaps are seen."};
}

std::string to_json(const Examination& found) {
  using Json = nlohmann::ordered_json;
  // "rung" is the released name of the monitoring mode.
  Json result{{"rung", describe_mode(found.features).name},
              {"meaning", describe_mode(found.features).meaning},
              {"checks", Json::object()},
              {"devices", Json::array()}};
  for (const Check& check : found.checks) {
    result["checks"][check.name] = {
        {"ok", check.ok}, {"found", check.found}, {"advice", check.ok ? "" : check.advice}};
  }
  for (const Device& device : found.devices) {
    result["devices"].push_back({{"name", device.name},
                                 {"opens", device.opens},
                                 {"odp", device.odp},
                                 {"implicit_odp", device.implicit_odp},
                                 {"window_1", device.window_1},
                                 {"window_2", device.window_2}});
  }
  return result.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string format_check(const Check& check) {
  const std::string indent(19, ' ');
  const std::string mark = check.ok ? "ok  " : coloured("poor", Colour::kYellow, stdout);
  return fmt::format("{} {:<13} {}\n", mark, keep_start(printable(check.name), 13), check.found) +
         (check.ok ? "" : wrapped(indent + check.advice, indent));
}

Check as_check(const Device& device) {
  if (!device.opens) {
    return {device.name, false, "cannot be opened", "Give this user access to /dev/infiniband."};
  }
  const auto yes = [](bool has) { return has ? "yes" : "no"; };
  return {
      device.name, true,
      fmt::format("ODP {}, implicit ODP {}, type 1 windows {}, type 2 windows {}", yes(device.odp),
                  yes(device.implicit_odp), yes(device.window_1), yes(device.window_2)),
      ""};
}

}  // namespace

int show_features() {
  auto* features =
      reinterpret_cast<decltype(&pinwatch_features)>(dlsym(RTLD_DEFAULT, "pinwatch_features"));
  return features != nullptr && features() >= 0 ? features() : kNoFeatures;
}

int doctor(bool as_json) {
  const Examination found = examine();
  if (as_json) {
    put(stdout, to_json(found));
    return 0;
  }
  std::string text;
  for (const Check& check : found.checks) text += format_check(check);
  for (const Device& device : found.devices) text += format_check(as_check(device));
  if (found.devices.empty()) {
    text += format_check(
        {"RDMA", false, "no device",
         "Install ibverbs-providers. With no hardware, `rdma link add` makes a Soft-RoCE device."});
  }
  const ModeText mode = describe_mode(found.features);
  put(stdout,
      text + '\n' + wrapped(fmt::format("Monitoring mode: {}. {}", mode.name, mode.meaning), ""));
  return 0;
}

}  // namespace pinwatch::tool
