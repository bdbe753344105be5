#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <memory>

#include "base/descriptor.h"
#include "tools/failure.h"

namespace pinwatch::tool {

template <class T>
using Shared = std::unique_ptr<T, void (*)(T*)>;

template <class T>
Shared<T> map_shared(const Descriptor& file) {
  void* memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) throw Failure(kToolFailed, "cannot map shared memory", errno);
  return {static_cast<T*>(memory), [](T* mapped) { munmap(mapped, sizeof(T)); }};
}

}  // namespace pinwatch::tool
