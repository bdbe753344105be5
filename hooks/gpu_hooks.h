// The hooks on a GPU's driver. Only libpinwatch.so has them.
//
// They are not exported under the driver's names. A program that keeps the driver's functions in
// variables of those names, or tests for them, would otherwise find ours, with or without a GPU. So
// look-ups are given them, and linked calls are rebound.
#pragma once

#include "base/export.h"
#include "notifier/gpu_interception.h"

namespace pinwatch::hooks::gpu {

// What the caller of dlsym or dlvsym is to be given in place of what that has found.
PINWATCH_EXPORT void* stand_in(const char* name, void* found);

// A look-up for the name gets its answer from the loader, and that may be the driver's own.
PINWATCH_EXPORT void note_look_up_by_loader(const char* name);

// A function that reports its call and makes it through `original`.
void* hook_for(const notifier::GpuFunction& function, void* original);

// UCX writes a jump over the functions that it finds, so it must find the driver's own.
inline constexpr const char* kPatcher = "libucm";

}  // namespace pinwatch::hooks::gpu
