// Where the preload's adapters extend the hooks. They set these pointers before the program starts,
// except for `descriptor_to_map`.
#pragma once

#include <array>
#include <atomic>

#include "hooks/calls.h"

namespace pinwatch::hooks {

// For an adapter that emulates a device. Returns the descriptor that mmap is to use, or -EINVAL.
using DescriptorToMap = int(int descriptor, size_t length, off_t offset);
inline constinit std::atomic<DescriptorToMap*> descriptor_to_map{nullptr};  // pairs with map()

inline long (*adapter_ioctl)(int descriptor, unsigned long request, void* argument,
                             Call call) = nullptr;

using Arguments = std::array<long, 6>;
inline long (*on_io_uring_register)(const Arguments& arguments, Call call) = nullptr;

// Gets what dlsym or dlvsym found in one library under a name that starts with "ibv_", and returns
// what the caller is to be given.
inline void* (*stand_in)(const char* name, void* found) = nullptr;

// Called before each dlopen, and before each look-up in one library. Any earlier dlopen of the
// thread has ended then, or is running constructors.
inline void (*before_loader_call)(bool is_deep_load) = nullptr;

}  // namespace pinwatch::hooks
