// The hooks on a GPU's driver. They go into the driver's own table of symbols, so the loader gives
// them to whoever links the driver or looks a function up, by any route.
#pragma once

#include "base/loader/loaded_object.h"

namespace pinwatch::hooks::gpu {

// For a driver that the loader is mapping.
void intercept(const LoadedObject& driver);

// For one that was loaded before GPU caching was turned on. It also rebinds the objects that have
// its functions already.
void intercept_loaded_driver();

}  // namespace pinwatch::hooks::gpu
