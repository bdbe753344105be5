#include "tools/children/exec.h"

#include <link.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <optional>

#include "base/linux/descriptor.h"
#include "base/loader/loader.h"
#include "base/scoped.h"
#include "tools/environment.h"
#include "trace/trace.h"

namespace pinwatch::tool {
namespace {

using trace::Gap;

constinit std::array<char, 32> own_ring{};  // the value of kRingVariable that this process has got

std::optional<std::string_view> value_in(char* const* environment, std::string_view name) {
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    const std::string_view entry = *environment;
    if (entry.starts_with(name) && entry.substr(name.size()).starts_with('=')) {
      return entry.substr(name.size() + 1);
    }
  }
  return std::nullopt;
}

// The loader then ignores LD_PRELOAD.
bool gains_rights(const char* path, const struct stat& file) {
  if (prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1) return false;
  return ((file.st_mode & S_ISUID) != 0 && file.st_uid != getuid()) ||
         ((file.st_mode & S_ISGID) != 0 && file.st_gid != getgid()) ||
         (getuid() != 0 && getxattr(path, "security.capability", nullptr, 0) > 0);
}

// A static program, or one for another word size. The loader itself names no interpreter either.
bool cannot_load_us(const char* path) {
  const Descriptor file = Descriptor::open(path, O_RDONLY);
  const auto read_at = [&](auto& record, size_t offset) {
    return sys::call(SYS_pread64, file.get(), &record, sizeof(record), offset) == sizeof(record);
  };
  ElfW(Ehdr) header{};
  if (!read_at(header, 0) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return false;
  if (header.e_ident[EI_CLASS] != ELFCLASS64) return true;
  ElfW(Phdr) segment{};
  for (size_t index = 0; index < header.e_phnum; ++index) {
    if (!read_at(segment, header.e_phoff + index * sizeof(segment))) return false;
    if (segment.p_type == PT_INTERP) return false;
  }
  return !file_name_in(path).starts_with("ld-") && !file_name_in(path).starts_with("ld.");
}

// A process that has changed its user may have capabilities until its exec.
std::optional<Gap> gap_to_ring() {
  shmid_ds ring{};
  const int error = sys::status(SYS_shmctl, std::atoi(own_ring.data()), IPC_STAT, &ring);
  if (error == -EACCES || getuid() != geteuid() || getgid() != getegid() ||
      (error == 0 && geteuid() != 0 && geteuid() != ring.shm_perm.uid)) {
    return Gap::kOtherUser;
  }
  const bool is_in_reach =
      error == 0 && ring.shm_segsz == sizeof(trace::Ring) && access(own_object().l_name, R_OK) == 0;
  return is_in_reach ? std::nullopt : std::optional(Gap::kOutOfReach);
}

std::optional<Gap> gap_of(const char* path, const struct stat& file, char* const* environment) {
  const auto ring = value_in(environment, trace::kRingVariable);
  if (ring && *ring != own_ring.data()) return std::nullopt;  // it has a tool of its own
  if (gains_rights(path, file)) return Gap::kSetUserId;
  if (cannot_load_us(path)) return Gap::kStatic;
  const std::string_view preloaded = value_in(environment, "LD_PRELOAD").value_or("");
  if (!ring || preloaded.find("libpinwatch-preload.so") == std::string_view::npos) {
    return Gap::kEnvironment;
  }
  return gap_to_ring();
}

// Returns whether the file is one that exec takes. Shells try it on each folder of PATH.
bool check(const char* path, char* const* environment) {
  struct stat file {};
  if (stat(path, &file) != 0 || !S_ISREG(file.st_mode) || access(path, X_OK) != 0) return false;
  if (const std::optional<Gap> gap = gap_of(path, file, environment)) {
    trace::unfollowed(*gap, 0, file_name_in(path).data());
  }
  return true;
}

// A launcher such as mpirun gives its ranks variables that the tool does not have.
[[gnu::constructor]] void load() {
  const char* const ring = std::getenv(trace::kRingVariable);
  if (ring == nullptr || !trace::active()) return;
  std::string_view(ring).copy(own_ring.data(), own_ring.size() - 1);
  for (const Switch& setting : kSwitches) {
    if (setting.cache_of.empty() || setting.value() == nullptr) continue;
    trace::write({{.type = trace::Type::kSetting, .call = trace::CallName(setting.name)}, {}});
  }
}

bool is_traced() { return own_ring[0] != '\0' && trace::active(); }

}  // namespace

void before_exec(const char* path, char* const* environment) {
  const SavedErrno saved;
  if (is_traced()) check(path, environment);
}

void before_exec_by_search(const char* name, char* const* environment) {
  if (!is_traced() || std::strchr(name, '/') != nullptr) return before_exec(name, environment);
  const SavedErrno saved;
  const std::string_view file = name;
  std::string_view folders = value_in(environ, "PATH").value_or("/bin:/usr/bin");
  std::array<char, PATH_MAX> path;
  for (bool is_last = false; !is_last;) {
    const std::string_view folder = folders.substr(0, folders.find(':'));
    is_last = folder.size() == folders.size();
    folders.remove_prefix(std::min(folder.size() + 1, folders.size()));
    if (folder.size() + file.size() + 2 > path.size()) continue;
    char* end = std::ranges::copy(folder, path.data()).out;
    if (!folder.empty()) *end++ = '/';
    *std::ranges::copy(file, end).out = '\0';
    if (check(path.data(), environment)) return;
  }
}

}  // namespace pinwatch::tool
