#pragma once

#include <sys/types.h>

#include <atomic>

#include "hooks/calls.h"

namespace pinwatch::hooks {

// For an adapter that plays a device. Returns the descriptor that mmap is to use, or -EINVAL.
using DescriptorToMap = int(int descriptor, size_t length, off_t offset);
[[gnu::visibility("hidden")]] extern std::atomic<DescriptorToMap*> descriptor_to_map;

// An adapter that is linked with the hooks may set this before the program starts.
using IoctlHook = long(int descriptor, unsigned long request, void* argument, Call call);
[[gnu::visibility("hidden")]] extern IoctlHook* adapter_ioctl;

}  // namespace pinwatch::hooks
