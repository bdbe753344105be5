// `pinwatch doctor`: tries what pinwatch needs of this machine, and says how to get what is
// missing.
#include "tools/commands/doctor.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <pinwatch/pinwatch.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "base/hook_verdict.h"
#include "base/linux/kernel_trials.h"
#include "base/linux/mappings.h"
#include "base/linux/module.h"
#include "base/linux/nvidia.h"
#include "base/linux/userfaultfd.h"
#include "runtime/settings.h"
#include "tools/commands/commands.h"
#include "tools/commands/devices.h"
#include "tools/commands/program.h"
#include "tools/failure.h"
#include "tools/output/text.h"

namespace pinwatch::tool {

namespace {

struct Examination {
  int features = 0;  // of a process under the preload
  std::vector<Check> checks;
  std::vector<Device> devices;
  std::vector<Check> settings;
};

// The features come back as an exit status, which has no room for those of the GPU source.
constexpr int kNoFeatures = 100;
constexpr int kHostFeatures = PINWATCH_HAS_GPU - 1;

int ask_under_the_preload(const char* question, const Settings& settings) {
  const PreloadPath preload(settings);
  Program trial({"/proc/self/exe", "doctor", question},
                {{"LD_PRELOAD", preload.with_the_others()}});
  std::optional<int> status;
  while (!status) status = trial.wait_for(std::chrono::milliseconds(100));
  if (!WIFEXITED(*status) || WEXITSTATUS(*status) >= kNoFeatures) {
    throw Failure(kToolFailed, kernel_trials::heeds_wipe_on_fork()
                                   ? "the library does not start on this machine"
                                   : "the library does not start, because the kernel lacks "
                                     "MADV_WIPEONFORK or ignores it");
  }
  return WEXITSTATUS(*status);
}

Check check_hooks(int features, const Settings& settings) {
  if ((features & PINWATCH_HAS_HOOKS) != 0) return {"hooks", true, "in effect", ""};
  if (!settings.hooks) return {"hooks", false, "turned off", "Unset PINWATCH_SOURCES."};
  const auto failed = [](const char* what, const char* advice) {
    return Check{"hooks", false, what, advice};
  };
  switch (static_cast<HookVerdict>(ask_under_the_preload("--hook-verdict", settings))) {
    case HookVerdict::kValgrind:
      return failed("left out under valgrind", "It would not see the change to glibc's code.");
    case HookVerdict::kCannotWrite:
      return failed("glibc's code cannot be written",
                    "Let the process map an executable page, and either write to /proc/self/mem or "
                    "make code writable with mprotect. A seccomp profile, SELinux or PR_SET_MDWE "
                    "may forbid that.");
    case HookVerdict::kLeftWritable:
      return failed("another library has patched glibc, and left its code writable",
                    "It could undo that unseen. Take it out of LD_PRELOAD.");
    case HookVerdict::kSanitizer:
      return failed("a sanitizer's allocator makes its own system calls",
                    "Run without the sanitizer, or rely on the kernel source.");
    default:
      return failed(
          "a test call of libc did not reach its hook",
          "Another library has replaced the function, or this glibc has code that pinwatch "
          "does not know. Take other interposers out of LD_PRELOAD, or get a later pinwatch.");
  }
}

Check check_module(int features, const Settings& settings) {
  if ((features & PINWATCH_HAS_MODULE) != 0) {
    return {"module", true, "sees every loss of a page", ""};
  }
  const auto failed = [](const char* what, const char* advice) {
    return Check{"module", false, what, advice};
  };
  switch (const Descriptor device = module::open(); std::min(device.get(), 0)) {
    case 0:
      if (!settings.module) return failed("turned off", "Unset PINWATCH_SOURCES.");
      [[fallthrough]];
    case -ENOSPC:
      return failed("has no room for this user",
                    "Raise max_user_watches or max_user_bytes in /sys/module/pinwatch/parameters.");
    case -EPROTO:
      return failed(
          "has another version of the interface",
          "Install the pinwatch-dkms package of this release, and load the module again.");
    case -EACCES:
    case -EPERM:
      return failed("refused", "Give this user, or this container, access to /dev/pinwatch.");
    default:
      // It is optional, so that is no fault unless it is asked for.
      return {
          "module", !settings.module_alone(), "not loaded",
          "Install pinwatch-dkms and run `modprobe pinwatch`. A container needs /dev/pinwatch."};
  }
}

// As it does from Linux 5.19. Otherwise only the hooks watch that.
bool watches_shared_memory() {
  void* const page =
      mmap(nullptr, page_size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const bool can = userfaultfd::add(userfaultfd::open().get(),
                                    Range::clamped(address_of(page), page_size())) == 0;
  munmap(page, page_size());
  return can;
}

Check check_kernel(int features, const Settings& settings) {
  if ((features & PINWATCH_HAS_MODULE) != 0) return {"userfaultfd", true, "not needed", ""};
  if ((features & PINWATCH_HAS_KERNEL) != 0) {
    return {"userfaultfd", true,
            watches_shared_memory() ? "reports unmaps" : "reports unmaps, but not of shared memory",
            ""};
  }
  if (!settings.kernel) return {"userfaultfd", false, "turned off", "Unset PINWATCH_SOURCES."};
  if (settings.kernel_by_default && gpu_shares_page_tables()) {
    return {"userfaultfd", false, "left off beside NVIDIA's HMM",
            "If no GPU kernel uses malloc memory, set PINWATCH_SOURCES=both."};
  }
  using userfaultfd::Trial;
  const Descriptor opened = userfaultfd::open();
  const auto failed = [](const char* what, const char* advice) {
    return Check{"userfaultfd", false, what, advice};
  };
  switch (userfaultfd::first_failed_trial(opened.get())) {
    case Trial::kOpen:
      return failed("refused",
                    "Allow userfaultfd and close_range in the container's seccomp profile, or give "
                    "access to /dev/userfaultfd. Before Linux 5.11, also set "
                    "vm.unprivileged_userfaultfd to 1.");
    case Trial::kWriteProtection:
      return failed(
          "has no write protection",
          "So it is not used: its other mode would send every page fault to pinwatch. "
          "Use Linux 5.15 or later, or 6.10 on AArch64, or a kernel with those backports.");
    case Trial::kEvents:
      return failed("does not report each unmap, discard and move",
                    "So it is not used. The kernel accepts these events and does not send them, as "
                    "a sandbox or an emulator may.");
    case Trial::kProbe:
      return failed("misses the second of two concurrent unmaps",
                    "So it is not used: a hit could overlook an unmap in flight. Use Linux 5.15 or "
                    "later, or a kernel with that backport.");
    case Trial::kThreads:
      return failed("has no room for the threads of its trial",
                    "A cache needs threads too, and may fail to open. Raise the limits on "
                    "processes and address space: ulimit -u and -v, and pids.max of the cgroup.");
    case Trial::kPassed:
      break;
  }
  return failed("its reader cannot start",
                "Allow close_range, which came with Linux 5.9, and raise the limits on processes, "
                "address space and descriptors: ulimit -u, -v and -n.");
}

Check check_mprotect(bool has_module) {
  const bool keeps = kernel_trials::mprotect_keeps_pinned_pages();
  if (!keeps && has_module) return {"mprotect", true, "the module sees what it loses", ""};
  return {"mprotect", keeps,
          keeps ? "keeps pinned pages" : "makes the next write copy a pinned page",
          "So each call invalidates the registrations of its pages, and one that reaches no hook "
          "can give a stale hit. Linux 5.19 has the fix."};
}

Check check_fork(bool has_module) {
  const bool keeps = kernel_trials::fork_keeps_pinned_pages();
  if (!keeps && has_module) return {"fork", true, "the module sees what it loses", ""};
  return {"fork", keeps, keeps ? "keeps pinned pages" : "is not known to keep pinned pages",
          "So each fork invalidates every registration, and one by a raw system call can give a "
          "stale hit. Linux 5.12 has the fix."};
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
  linux_abi::UringParameters parameters{};
  const Descriptor ring(sys::status(SYS_io_uring_setup, 1, &parameters));
  char byte = 0;
  const iovec buffer{&byte, 1};
  const linux_abi::UringTable table{1, 0, 0, address_of(&buffer), 0};
  const int error = ring.valid()
                        ? sys::status(SYS_io_uring_register, ring.get(),
                                      linux_abi::kUringRegisterTable, &table, sizeof(table))
                        : ring.get();
  if (error == -EINVAL) {
    return {"io_uring", false, "cannot replace single buffers",
            "Only the io_uring backend needs that. It came with Linux 5.14."};
  }
  return {"io_uring", error == 0, error == 0 ? "registers buffers" : std::strerror(-error),
          "Only the io_uring backend needs it. Allow its system calls, and set "
          "kernel.io_uring_disabled to 0."};
}

Check check_mappings() {
  Mapping mapping;
  if (MappingReader().find(0, mapping) != 0) {
    return {"mappings", false, "unknown, so nothing is cached", "Mount /proc."};
  }
  const bool queries = !MappingReader::must_read_text();
  return {"mappings", queries, queries ? "queried one at a time" : "read as text",
          "The first misses in a mapping are faster from Linux 6.11, above all in one of a file."};
}

Examination examine() {
  const auto settings = Settings::from_environment();
  if (settings.error != nullptr) throw Failure(kBadUsage, settings.error);
  if (settings.module_alone() && !module::open().valid()) {
    const Check module = check_module(0, settings);
    throw Failure(kToolFailed, fmt::format("PINWATCH_SOURCES=module cannot be met (module: {}). {}",
                                           module.found, module.advice));
  }
  const int features = ask_under_the_preload("--features", settings);
  const bool has_module = (features & PINWATCH_HAS_MODULE) != 0;
  const bool membarrier = (features & PINWATCH_HAS_MEMBARRIER) != 0;
  return {features,
          {check_hooks(features, settings),
           check_module(features, settings),
           check_kernel(features, settings),
           {"membarrier", membarrier,
            membarrier ? "a hit needs no fence" : "refused, so each hit takes a fence",
            "Allow the membarrier system call in the container's seccomp profile."},
           check_mprotect(has_module),
           check_fork(has_module),
           check_mappings(),
           check_memlock(),
           check_io_uring(),
           check_gpu(settings)},
          examine_devices(),
          check_environment()};
}

struct ModeText {
  const char* name;
  const char* meaning;
};

ModeText describe_mode(int features) {
  const bool hooks = (features & PINWATCH_HAS_HOOKS) != 0;
  if ((features & PINWATCH_HAS_MODULE) != 0) {
    return {"module", "That is the best: no hit is stale or makes a system call."};
  }
  if ((features & PINWATCH_HAS_KERNEL) == 0) {
    return hooks ? ModeText{"hooks",
                            "A hit makes no system call. Unmaps by a raw instruction go unseen."}
                 : ModeText{
                       "none",
                       "Memory is paged on demand where the device can, and otherwise not cached."};
  }
  if (!hooks) return {"kernel", "Every hit makes a system call, and files are not cached."};
  return {"both", (features & PINWATCH_ALWAYS_PROBES) != 0
                      ? "That is the best without the module. With PINWATCH_STRICT every hit makes "
                        "a system call."
                      : "That is the best without the module: a hit makes no system call, and raw "
                        "unmaps are seen."};
}

std::string to_json(const Examination& found) {
  using Json = nlohmann::ordered_json;
  // "rung" is the released name of the monitoring mode.
  Json result{{"rung", describe_mode(found.features).name},
              {"meaning", describe_mode(found.features).meaning},
              {"checks", Json::object()},
              {"devices", Json::array()},
              {"settings", Json::array()}};
  for (const Check& setting : found.settings) {
    result["settings"].push_back(
        {{"name", setting.name}, {"value", setting.found}, {"effect", setting.advice}});
  }
  for (const Check& check : found.checks) {
    result["checks"][check.name] = {
        {"ok", check.ok}, {"found", check.found}, {"advice", check.ok ? "" : check.advice}};
  }
  for (const Device& device : found.devices) {
    result["devices"].push_back({{"name", device.name},
                                 {"opens", device.opens},
                                 {"odp", device.odp},
                                 {"odp_fallback", device.odp && device.odp_fault.empty()},
                                 {"odp_fault", device.odp_fault},
                                 {"implicit_odp", device.implicit_odp},
                                 {"window_1", device.window_1},
                                 {"window_2", device.window_2},
                                 {"preload_windows", device.opens && device.window_fault.empty()},
                                 {"window_fault", device.window_fault}});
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
      device.name, device.odp_fault.empty(),
      fmt::format("ODP {}, implicit ODP {}, type 1 windows {}, type 2 windows {}", yes(device.odp),
                  yes(device.implicit_odp), yes(device.window_1), yes(device.window_2)),
      fmt::format("A cache does not fall back to this device's ODP, because {}. Memory that cannot "
                  "be watched is registered at each use.",
                  device.odp_fault)};
}

Check check_windows(const Device& device) {
  const bool binds = device.window_fault.empty();
  return {device.name, binds,
          binds ? "the preload keeps remote buffers pinned, with a window for each key"
                : "the preload binds no windows, because " + device.window_fault,
          "Each registration with remote rights reaches the kernel, so leave a middleware's own "
          "cache on."};
}

std::string to_text(const Examination& found) {
  std::string text;
  for (const Check& check : found.checks) text += format_check(check);
  for (const Device& device : found.devices) {
    text += format_check(as_check(device));
    if (device.opens) text += format_check(check_windows(device));
  }
  if (!kBuiltWithVerbs) {
    text += format_check({"RDMA", false, "built without libibverbs",
                          "Install the headers of rdma-core 32 or later, and build again."});
  } else if (found.devices.empty()) {
    text += format_check(
        {"RDMA", false, "no device",
         "Install ibverbs-providers. With no hardware, `rdma link add` makes a Soft-RoCE device."});
  }
  for (const Check& setting : found.settings) {
    const std::string assignment = printable(setting.name + '=' + setting.found);
    text += format_check({"setting", false, keep_start(assignment, kColumns - 19), setting.advice});
  }
  const ModeText mode = describe_mode(found.features);
  return text + '\n' + wrapped(fmt::format("Monitoring mode: {}. {}", mode.name, mode.meaning), "");
}

// Neither of "hooks" and "kernel" does what the other does.
bool is_at_least(std::string_view mode, std::string_view least) {
  return least.empty() || least == "none" || mode == least || mode == "module" ||
         (mode == "both" && least != "module");
}

}  // namespace

int show_features() {
  auto* features =
      reinterpret_cast<decltype(&pinwatch_features)>(dlsym(RTLD_DEFAULT, "pinwatch_features"));
  return features != nullptr && features() >= 0 ? features() & kHostFeatures : kNoFeatures;
}

int show_hook_verdict() {
  auto* const verdict = reinterpret_cast<decltype(&pinwatch_private_hook_verdict)>(
      dlsym(RTLD_DEFAULT, "pinwatch_private_hook_verdict"));
  return show_features() != kNoFeatures ? static_cast<int>(verdict()) : kNoFeatures;
}

int doctor(const DoctorOptions& options) {
  const Examination found = examine();
  put(stdout, options.as_json ? to_json(found) : to_text(found));
  const std::string_view mode = describe_mode(found.features).name;
  if (is_at_least(mode, options.least_mode)) return 0;
  flush_stdout();
  say(fmt::format("the monitoring mode is {}, and {} is required", mode, options.least_mode));
  return 1;
}

}  // namespace pinwatch::tool
