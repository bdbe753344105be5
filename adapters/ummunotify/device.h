// /dev/ummunotify without its own driver. The program's descriptor is the reading end of a pipe
// that holds a byte while there is something to read, so that poll, O_NONBLOCK and SIGIO are the
// kernel's own. Errors are negative errno values.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace pinwatch::ummunotify {

struct Device;

// Returns the descriptor.
int open(int flags);

// Returns null if the descriptor is not an emulated device. With none open, this is one load.
Device* find(int descriptor);

// Safe in a signal handler, and a cancellation point.
long read(Device& device, void* buffer, size_t bytes);

int control(Device& device, unsigned long request, void* argument);

// Returns the descriptor that mmap is to use in place of the device's.
int file_to_map(const Device& device, size_t length, off_t offset);

// The program's descriptor is left for the caller to close.
void close(Device& device);

}  // namespace pinwatch::ummunotify
