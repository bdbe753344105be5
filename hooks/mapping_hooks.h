#pragma once

#include <sys/types.h>

#include <atomic>

namespace pinwatch::hooks {

// For an adapter that plays a device. Returns the descriptor that mmap is to use, or -EINVAL.
using DescriptorToMap = int(int descriptor, size_t length, off_t offset);
[[gnu::visibility("hidden")]] extern std::atomic<DescriptorToMap*> descriptor_to_map;

}  // namespace pinwatch::hooks
