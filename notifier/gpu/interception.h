// The GPU source as the hooks use it.
//
// The hooks serve only to deregister freed memory at once, and to revoke its keys. A hit asks the
// driver, and so is right whatever they miss.
#pragma once

#include <array>

#include "base/function_ref.h"
#include "notifier/gpu/driver.h"

namespace pinwatch::notifier::gpu {

bool is_on();
// False while the GPU source is off, or the program has not loaded the driver.
bool has_driver();

// False while the source is off.
bool is_driver(std::string_view path);

// Takes the functions that we call from the driver's table, before the hooks go into that.
void note_driver(const LoadedObject& driver);
// Some code may have the driver's own function, from now on and in children too.
void note_bypass();

// Makes an intercepted call, and tells the watches what it has done.
using Arguments = std::array<uint64_t, 6>;
int intercept(const GpuFunction& function, const Arguments& arguments, FunctionRef<int()> call);

}  // namespace pinwatch::notifier::gpu
