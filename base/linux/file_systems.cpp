#include "base/linux/mappings.h"

#include <sys/sysmacros.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>

namespace pinwatch {
namespace {

// A line is "36 35 0:24 / /dev/shm rw shared:4 - tmpfs tmpfs rw". Paths have their spaces escaped.
bool is_mount_in_memory(const char* line, uint64_t device) {
  unsigned high = 0;
  unsigned low = 0;
  const char* type = std::strstr(line, " - ");
  // NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.*): it reads only numbers
  if (std::sscanf(line, "%*d %*d %u:%u", &high, &low) != 2 || makedev(high, low) != device ||
      type == nullptr) {
    return false;
  }
  const std::string_view rest(type);
  return rest.starts_with(" - tmpfs ") || rest.starts_with(" - hugetlbfs ") ||
         rest.starts_with(" - ramfs ");
}

}  // namespace

// statfs would need the file's path, and can hang on a network file system.
bool keeps_files_in_memory(uint64_t device) {
  // A number is used again after an unmount, so only the safe answer is remembered.
  static constinit std::array<std::atomic<uint64_t>, 8> on_disk{};  // relaxed
  std::atomic<uint64_t>& remembered = on_disk[device % on_disk.size()];
  if (major(device) != 0 || remembered.load(std::memory_order_relaxed) == device) return false;
  const std::unique_ptr<FILE, int (*)(FILE*)> mounts(
      std::fopen("/proc/thread-self/mountinfo", "re"), std::fclose);
  if (mounts == nullptr) return false;
  char* line = nullptr;
  size_t room = 0;
  bool found = false;
  while (!found && getline(&line, &room, mounts.get()) > 0) {
    found = is_mount_in_memory(line, device);
  }
  std::free(line);
  if (!found) remembered.store(device, std::memory_order_relaxed);
  return found;
}

}  // namespace pinwatch
