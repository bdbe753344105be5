#include "runtime/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

namespace pinwatch {
namespace {

std::string_view variable(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

bool read_flag(const char* name, bool& flag) {
  const std::string_view text = variable(name);
  if (!text.empty()) flag = text == "1";
  return text.empty() || text == "0" || text == "1";
}

bool read_depth(std::string_view text, uint32_t& depth) {
  if (text.empty()) return true;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), depth);
  return error == std::errc() && end == text.end() && depth != 0 &&
         depth <= trace::kGreatestStackDepth;
}

bool read_bytes_or_zero(std::string_view text, size_t& bytes) {
  if (text == "0") bytes = 0;
  return text == "0" || read_bytes(text, bytes);
}

bool read_protect(std::string_view text, Settings::Protect& protect) {
  if (text == "odp") protect = Settings::Protect::kOdp;
  if (text == "report") protect = Settings::Protect::kReport;
  return protect != Settings::Protect::kRevoke || text.empty() || text == "revoke";
}

bool read_adapters(std::string_view text, Settings& settings) {
  if (text.empty() || text == "all") return true;
  settings.libfabric = settings.ucx = settings.open_mpi = settings.ummunotify = false;
  while (!text.empty() && text != "none") {
    const std::string_view name(text.data(), std::min(text.find(','), text.size()));
    if (name != "libfabric" && name != "ucx" && name != "openmpi" && name != "ummunotify") {
      return false;
    }
    settings.libfabric |= name == "libfabric";
    settings.ucx |= name == "ucx";
    settings.open_mpi |= name == "openmpi";
    settings.ummunotify |= name == "ummunotify";
    text.remove_prefix(std::min(name.size() + 1, text.size()));
  }
  return true;
}

}  // namespace

bool read_bytes(std::string_view text, size_t& bytes) {
  if (text.empty()) return true;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), bytes);
  std::string_view unit(end, text.end());
  constexpr std::string_view kLetters = "KMGTkmgt";
  const size_t letter = kLetters.find_first_of(unit.substr(0, 1));
  const size_t shift = letter < kLetters.size() ? 10 * (letter % 4 + 1) : 0;
  if (shift != 0) unit.remove_prefix(1);
  if (error != std::errc() || bytes == 0 || bytes > SIZE_MAX >> shift) return false;
  bytes <<= shift;
  return unit.empty() || unit == "B" || (shift != 0 && unit == "iB");
}

Settings Settings::from_environment() {
  Settings settings;
  const std::string_view sources = variable("PINWATCH_SOURCES");
  const bool both = sources.empty() || sources == "both";
  settings.kernel_by_default = sources.empty();
  const auto require = [&](bool holds, const char* message) {
    if (!holds) settings.error = message;
  };
  settings.hooks = both || sources == "hooks";
  settings.kernel = both || sources == "kernel";
  settings.module = sources.empty() || sources == "module";
  require(settings.hooks || settings.kernel || settings.module || sources == "none",
          "PINWATCH_SOURCES must be both, hooks, kernel, module or none");
  require(read_flag("PINWATCH_STRICT", settings.strict), "PINWATCH_STRICT must be 0 or 1");
  const std::string_view gpu = variable("PINWATCH_GPU");
  settings.cuda = gpu == "cuda";
  require(settings.cuda || gpu.empty() || gpu == "none", "PINWATCH_GPU must be cuda or none");
  if (!variable("PINWATCH_TRACE").empty()) settings.trace_file = variable("PINWATCH_TRACE").data();
  require(read_depth(variable("PINWATCH_STACK_DEPTH"), settings.stack_depth),
          "PINWATCH_STACK_DEPTH must be a number from 1 to 256");

  require(read_protect(variable("PINWATCH_PROTECT"), settings.protect),
          "PINWATCH_PROTECT must be revoke, odp or report");
  const std::string_view summary = variable("PINWATCH_SUMMARY");
  if (!summary.empty() && summary != "0") settings.summary = summary.data();
  require(read_flag("PINWATCH_WINDOWS", settings.windows), "PINWATCH_WINDOWS must be 0 or 1");
  require(read_flag("PINWATCH_LINGER", settings.linger), "PINWATCH_LINGER must be 0 or 1");
  require(read_flag("PINWATCH_CHECK_KEYS", settings.check_keys),
          "PINWATCH_CHECK_KEYS must be 0 or 1");
  require(read_flag("PINWATCH_SANITIZE", settings.sanitize), "PINWATCH_SANITIZE must be 0 or 1");
  require(settings.hooks || !settings.sanitize,
          "PINWATCH_SANITIZE needs the hooks, which PINWATCH_SOURCES has turned off");
  settings.check_keys |= settings.sanitize;
  require(read_bytes_or_zero(variable("PINWATCH_QUARANTINE"), settings.quarantine_bytes),
          "PINWATCH_QUARANTINE must be a number of bytes, such as 0, 4096 or 64M");
  require(read_bytes(variable("PINWATCH_MAX_PINNED"), settings.max_pinned_bytes),
          "PINWATCH_MAX_PINNED must be a number of bytes above 0, such as 4096, 64M or 2G");
  require(read_bytes(variable("PINWATCH_MAX_GPU"), settings.max_gpu_bytes),
          "PINWATCH_MAX_GPU must be a number of bytes above 0, such as 4096, 64M or 2G");
  require(read_adapters(variable("PINWATCH_ADAPTERS"), settings),
          "PINWATCH_ADAPTERS must be all, none, or some of libfabric,ucx,openmpi,ummunotify");
  if (settings.protect == Protect::kReport) {
    settings.libfabric = settings.ucx = settings.open_mpi = settings.ummunotify = false;
    require(!settings.linger, "PINWATCH_LINGER needs a PINWATCH_PROTECT other than report");
  }
  return settings;
}

}  // namespace pinwatch
