#include "tools/commands/target.h"

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace pinwatch::tool {

namespace fs = std::filesystem;

std::optional<Target> Target::find(int process) {
  const std::string wanted = fmt::format("/memfd:{} (deleted)", trace::Status::kFileName);
  std::error_code error;
  for (fs::directory_iterator entry(fmt::format("/proc/{}/fd", process), error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    std::error_code ignored;
    if (fs::read_symlink(entry->path(), ignored) != wanted) continue;
    Descriptor file = Descriptor::open(entry->path().c_str(), O_RDWR | O_NONBLOCK | O_NOCTTY);
    // Unless it is sealed, its owner could shrink it under us.
    const int seals = fcntl(file.get(), F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 ||
        lseek(file.get(), 0, SEEK_END) != sizeof(trace::Status)) {
      continue;
    }
    Shared<trace::Status> status = map_shared<trace::Status>(file);
    if (status->magic == trace::Ring::kMagic &&
        read_proc(process, "maps").find("/libpinwatch.so") != std::string::npos) {
      return Target{std::move(file), std::move(status)};
    }
  }
  return std::nullopt;
}

std::string read_proc(int process, const std::string& name) {
  std::ostringstream text;
  text << std::ifstream(fmt::format("/proc/{}/{}", process, name)).rdbuf();
  return text.str();
}

}  // namespace pinwatch::tool
