#include "tools/commands/preload_path.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "tools/failure.h"

namespace pinwatch::tool {

namespace fs = std::filesystem;

std::string path_of(const Descriptor& descriptor) {
  return fmt::format("/proc/{}/fd/{}", getpid(), descriptor.get());
}

// An installed tree may have been moved, and the build tree keeps its tool in bin.
PreloadPath::PreloadPath() {
  constexpr const char* kPreload = "libpinwatch-preload.so";
  fs::path folder =
      (fs::read_symlink("/proc/self/exe").parent_path() / PINWATCH_BIN_TO_LIB).lexically_normal();
  if (!fs::exists(folder / kPreload)) {
    throw Failure(kToolFailed, "cannot find " + (folder / kPreload).string());
  }
  // The loader splits LD_PRELOAD at spaces and colons and expands $, with no way to quote them.
  folder_ = Descriptor::open(folder.c_str(), O_PATH);
  if (folder.string().find_first_of(" :$") != std::string::npos) folder = path_of(folder_);
  path_ = folder / kPreload;
}

std::string PreloadPath::with_the_others() const { return in_front_of("LD_PRELOAD", path_); }

std::string in_front_of(const char* variable, const std::string& ours) {
  const char* theirs = std::getenv(variable);
  return theirs != nullptr && *theirs != '\0' ? ours + ':' + theirs : ours;
}

}  // namespace pinwatch::tool
