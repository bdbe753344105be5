// What the kernel shows of NVIDIA's modules.
#pragma once

#include <array>
#include <string_view>

#include "base/linux/descriptor.h"

namespace pinwatch {

// Without one, a card can register GPU memory only as a dma-buf.
inline bool has_peer_memory_module() {
  return Descriptor::open("/sys/module/nvidia_peermem", O_PATH).valid() ||
         Descriptor::open("/sys/module/nv_peer_mem", O_PATH).valid();
}

// With HMM, NVIDIA's driver lets a GPU kernel use ordinary malloc memory. It refuses a mapping that
// has a userfaultfd, so the kernel would fault on any mapping that we watch.
//
// Only the open kernel modules have HMM. nvidia_uvm is often not loaded until CUDA starts, and has
// HMM on by default.
inline bool gpu_shares_page_tables() {
  std::array<char, 256> buffer{};
  const auto read = [&](const char* path) {
    const long bytes =
        sys::call(SYS_read, Descriptor::open(path, O_RDONLY).get(), buffer.data(), buffer.size());
    return std::string_view(buffer.data(), bytes > 0 ? static_cast<size_t>(bytes) : 0);
  };
  const std::string_view version = read("/proc/driver/nvidia/version");
  const bool is_open = version.find("Open Kernel Module") != std::string_view::npos;
  if (!version.empty() && !is_open) return false;
  const std::string_view disabled = read("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm");
  return disabled.empty() ? is_open : disabled.starts_with('N') || disabled.starts_with('0');
}

}  // namespace pinwatch
