// Shared memory with a traced process, and how the tool finds such a process.
#pragma once

#include <cerrno>
#include <memory>
#include <optional>
#include <string>

#include <sys/mman.h>

#include "base/linux/descriptor.h"
#include "tools/failure.h"
#include "trace/format.h"

namespace pinwatch::tool {

template <class T>
using Shared = std::unique_ptr<T, void (*)(T*)>;

template <class T>
Shared<T> map_shared(const Descriptor& file) {
  void* memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) throw Failure(kToolFailed, "cannot map shared memory", errno);
  return {static_cast<T*>(memory), [](T* mapped) { munmap(mapped, sizeof(T)); }};
}

struct Target {
  Descriptor file;
  Shared<trace::Status> status;

  // Returns nothing if the process offers no status that this user may open.
  static std::optional<Target> find(int process);
};

// All of /proc/PROCESS/NAME, or nothing.
std::string read_proc(int process, const std::string& name);

}  // namespace pinwatch::tool
