#include "tools/children/exec.h"

#include <alloca.h>
#include <link.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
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

enum class Format : uint8_t { kDynamic, kStatic, kScript, kUnknown };

// A program for another word size counts as static. The loader itself names no interpreter either.
Format format_of(const char* path) {
  const Descriptor file = Descriptor::open(path, O_RDONLY);
  if (!file.valid()) return Format::kDynamic;
  ElfW(Ehdr) header{};
  sys::call(SYS_pread64, file.get(), &header, sizeof(header), 0);
  if (std::memcmp(header.e_ident, "#!", 2) == 0) return Format::kScript;
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return Format::kUnknown;
  if (header.e_ident[EI_CLASS] != ELFCLASS64) return Format::kStatic;
  for (size_t index = 0; index < header.e_phnum; ++index) {
    ElfW(Word) type = 0;
    sys::call(SYS_pread64, file.get(), &type, sizeof(type),
              header.e_phoff + index * header.e_phentsize);
    if (type == PT_INTERP) return Format::kDynamic;
  }
  const std::string_view name = file_name_in(path);
  return name.starts_with("ld-") || name.starts_with("ld.") ? Format::kDynamic : Format::kStatic;
}

// The loader then ignores LD_PRELOAD.
bool gains_rights(const char* path) {
  struct stat file {};
  struct statfs mount {};
  if (stat(path, &file) != 0 || statfs(path, &mount) != 0 || (mount.f_flags & ST_NOSUID) != 0 ||
      prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1) {
    return false;
  }
  return ((file.st_mode & S_ISUID) != 0 && file.st_uid != getuid()) ||
         ((file.st_mode & S_ISGID) != 0 && file.st_gid != getgid()) ||
         (getuid() != 0 && getxattr(path, "security.capability", nullptr, 0) > 0);
}

// A process that has changed its user may have capabilities until its exec.
std::optional<Gap> gap_to_ring(bool resets_user) {
  if (getuid() != geteuid() || getgid() != getegid()) {
    return resets_user ? std::nullopt : std::optional(Gap::kOtherUser);
  }
  shmid_ds ring{};
  const int error = sys::status(SYS_shmctl, std::atoi(own_ring.data()), IPC_STAT, &ring);
  if (error == -EACCES || (error == 0 && geteuid() != 0 && geteuid() != ring.shm_perm.uid)) {
    return Gap::kOtherUser;
  }
  const bool is_in_reach =
      error == 0 && ring.shm_segsz == sizeof(trace::Ring) && access(own_object().l_name, R_OK) == 0;
  return is_in_reach ? std::nullopt : std::optional(Gap::kOutOfReach);
}

std::optional<Gap> gap_of(const char* path, const Start& start) {
  const std::string_view ring = value_in(start.environment, trace::kRingVariable).value_or("");
  if (!ring.empty() && ring != own_ring.data()) return std::nullopt;  // it has a tool of its own
  const Format format = format_of(path);
  // The call will fail. Only those that search give such a file to the shell.
  if (format == Format::kUnknown && !start.searches && !start.has_begun) return std::nullopt;
  if (format <= Format::kStatic && gains_rights(path)) return Gap::kSetUserId;
  if (format == Format::kStatic) return Gap::kStatic;
  const std::string_view preloaded = value_in(start.environment, "LD_PRELOAD").value_or("");
  if (ring.empty() || preloaded.find("libpinwatch-preload.so") == std::string_view::npos) {
    return Gap::kEnvironment;
  }
  return gap_to_ring(start.resets_user);
}

// Shells try exec on each folder of PATH.
bool is_a_program(const char* path) {
  struct stat file {};
  return stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0;
}

void report(const char* path, const Start& start) {
  const std::optional<Gap> gap = gap_of(path, start);
  if (!gap) return;
  trace::write({{.type = trace::Type::kUnfollowed,
                 .gap = *gap,
                 .thread = sys::thread_id(),
                 .call = trace::CallName(file_name_in(start.file))},
                {}});
}

// Returns whether the folder has the program. An empty one is the current folder.
[[gnu::noinline]] bool report_if_in(std::string_view folder, const Start& start) {
  const std::string_view name = start.file;
  if (folder.size() + name.size() >= PATH_MAX) return false;
  auto* const path = static_cast<char*>(alloca(folder.size() + name.size() + 2));
  char* end = std::ranges::copy(folder, path).out;
  if (!folder.empty()) *end++ = '/';
  *std::ranges::copy(name, end).out = '\0';
  if (!is_a_program(path)) return false;
  report(path, start);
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

void check_start(const Start& start) {
  if (!is_traced()) return;
  const SavedErrno saved;
  if (!start.searches || std::strchr(start.file, '/') != nullptr) {
    if (start.has_begun || is_a_program(start.file)) report(start.file, start);
    return;
  }
  std::string_view folders = value_in(environ, "PATH").value_or("/bin:/usr/bin");
  while (!report_if_in(folders.substr(0, folders.find(':')), start) &&
         folders.find(':') != std::string_view::npos) {
    folders.remove_prefix(folders.find(':') + 1);
  }
}

void check_start_at(int folder, const char* name, char* const* environment) {
  if (!is_traced()) return;
  const SavedErrno saved;
  const Descriptor file(*name != '\0' ? sys::status(SYS_openat, folder, name, O_PATH | O_CLOEXEC)
                                      : -1);
  const auto link = path_with("/proc/self/fd/", *name != '\0' ? file.get() : folder);
  std::array<char, 256> path{};
  sys::call(SYS_readlinkat, AT_FDCWD, link.data(), path.data(), path.size() - 1);
  if (is_a_program(link.data())) report(link.data(), {path.data(), environment});
}

}  // namespace pinwatch::tool
