#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/export.h"
#include "trace/format.h"

namespace pinwatch {

// What the environment asks for.
struct Settings {
  enum class Protect : uint8_t { kRevoke, kOdp, kReport };

  bool hooks = true;
  bool kernel = true;  // userfaultfd
  bool module = true;
  bool kernel_by_default = true;  // the environment names no source
  bool strict = false;
  bool cuda = false;
  size_t max_gpu_bytes = 0;
  const char* trace_file = nullptr;
  uint32_t stack_depth = trace::kUsualStackDepth;

  // For the preload.
  Protect protect = Protect::kRevoke;
  bool windows = true;
  bool linger = false;
  bool check_keys = false;
  bool sanitize = false;  // it implies check_keys
  size_t quarantine_bytes = size_t{64} << 20;
  size_t max_pinned_bytes = 0;
  bool libfabric = true;
  bool ucx = true;
  bool open_mpi = true;
  bool ummunotify = true;
  const char* summary = nullptr;  // "1" or the name of a file

  const char* error = nullptr;  // a sentence for the user, if a variable has a bad value

  [[nodiscard]] bool module_alone() const { return module && !hooks; }

  PINWATCH_EXPORT static Settings from_environment();
};

// Parses a size such as 4096, 64M or 2GiB. Empty text leaves `bytes` as it is.
bool read_bytes(std::string_view text, size_t& bytes);

}  // namespace pinwatch
