#include "base/linux/mappings.h"

#include <sys/sysmacros.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <memory>
#include <string_view>

namespace pinwatch {

// statfs would need the file's path, and can hang on a network file system.
bool keeps_files_in_memory(uint64_t device) {
  // A number is used again after an unmount, so only the safe answer is remembered.
  static constinit std::array<std::atomic<uint64_t>, 8> on_disk{};  // relaxed
  std::atomic<uint64_t>& remembered = on_disk[device % on_disk.size()];
  if (major(device) != 0 || remembered.load(std::memory_order_relaxed) == device) return false;
  const std::unique_ptr<FILE, int (*)(FILE*)> mounts(
      std::fopen("/proc/thread-self/mountinfo", "re"), std::fclose);
  if (mounts == nullptr) return false;
  // A line is "36 35 0:24 / /dev/shm rw shared:4 - tmpfs tmpfs rw". Paths escape their spaces.
  constexpr const char* kLine = "%*d %*d %u:%u %*[^ ] %*[^ ] %*[^-]- %15s%*[^\n]";
  unsigned high = 0;
  unsigned low = 0;
  std::array<char, 16> name{};
  bool found = false;
  // NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.*): the one string has a width
  while (!found && std::fscanf(mounts.get(), kLine, &high, &low, name.data()) == 3) {
    const std::string_view type = name.data();
    found =
        makedev(high, low) == device && (type == "tmpfs" || type == "hugetlbfs" || type == "ramfs");
  }
  if (!found) remembered.store(device, std::memory_order_relaxed);
  return found;
}

}  // namespace pinwatch
