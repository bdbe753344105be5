// The part of `pinwatch doctor` that looks at what a job brings: its environment and its GPUs.
#include "tools/commands/doctor.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "base/linux/nvidia.h"
#include "tools/environment.h"
#include "tools/output/text.h"

namespace pinwatch::tool {

std::vector<Check> check_environment() {
  std::vector<Check> checks;
  for (const Switch& setting : kSwitches) {
    const char* const value = setting.value();
    if (value == nullptr) continue;
    std::string effect(setting.effect);
    if (!setting.cache_of.empty()) {
      effect =
          fmt::format("It turns off the registration cache of {}. {}", setting.cache_of, effect);
    }
    checks.push_back({setting.name, false, value, effect});
  }
  return checks;
}

// It makes no context, and so takes none of a GPU's memory.
Check check_gpu(const Settings& settings) {
  constexpr int kExportsDmaBufs = 124;  // CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto call = [&](const char* name, auto... arguments) {
    auto* const function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(driver, name));
    return function != nullptr ? function(arguments...) : -1;
  };
  if (driver == nullptr) return {"GPU", true, "no driver of NVIDIA's", ""};
  int count = 0;
  if (const int error = call("cuInit", 0U); error != 0 || call("cuDeviceGetCount", &count) != 0) {
    return {
        "GPU", !settings.cuda, fmt::format("the driver does not start, with CUDA error {}", error),
        "Give this user or container access to /dev/nvidia*, and look at CUDA_VISIBLE_DEVICES."};
  }
  bool exports = count != 0;
  for (int device = 0; device < count; ++device) {
    int value = 0;
    exports &= call("cuDeviceGetAttribute", &value, kExportsDmaBufs, device) == 0 && value != 0;
  }
  const bool has_module = has_peer_memory_module();
  const auto yes = [](bool has) { return has ? "yes" : "no"; };
  return {"GPU", (exports || has_module) && settings.cuda,
          fmt::format("{}, dma-buf {}, peer-memory module {}, caching {}",
                      counted(static_cast<uint64_t>(count), "GPU"), yes(exports), yes(has_module),
                      settings.cuda ? "on" : "off"),
          exports || has_module
              ? "Set PINWATCH_GPU=cuda to cache and guard the registrations of GPU memory."
              : "No card can register GPU memory. Run `modprobe nvidia-peermem`, or use NVIDIA's "
                "open kernel modules, which export dma-bufs."};
}

}  // namespace pinwatch::tool
