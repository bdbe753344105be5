// One thread for the process, which wakes the janitor when a watched process ends.
#pragma once

#include <cstdint>

#include "base/descriptor.h"

namespace pinwatch::cache::grants::deaths {

// A pidfd, or the error. Closing it ends the watch.
Descriptor watch(int pid);

bool has_ended(const Descriptor& process);

// Changes after each death, and before the janitor is woken.
uint64_t count();

}  // namespace pinwatch::cache::grants::deaths
