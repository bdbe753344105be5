// The GPU source as the hooks use it.
//
// The hooks serve only to deregister freed memory at once, and to revoke its keys. A hit asks the
// driver, and so is right whatever they miss.
#pragma once

#include <array>

#include "base/export.h"
#include "base/function_ref.h"
#include "notifier/sources/gpu_source.h"

namespace pinwatch::notifier::gpu {

// Every intercepted name starts so. It spares the hook of dlsym a call.
inline constexpr const char* kFunctionPrefix = "cu";

// Null while it is off.
PINWATCH_EXPORT GpuSource* source();
// The same, after a look at the environment. It works before any constructor has run.
GpuSource* source_if_wanted();
// Null also while the program has not loaded the driver.
GpuSource* open_source();

// These work while the source is off, because it can be turned on later.
bool is_driver(std::string_view path);
PINWATCH_EXPORT const GpuFunction* function_named(const char* symbol);
// Some code may have the driver's own function, from now on and in children too.
PINWATCH_EXPORT void note_bypass();

// Points the calls of the objects that are new at the hooks. It may wait for the loader's lock. A
// miss calls it, and so does dlsym on a handle, which comes between a dlopen and the object's use.
PINWATCH_EXPORT void rebind();
// The hooks are a layer above this one, so they pass in the function that does that.
void set_rebind(void (*function)());

// Makes an intercepted call, and tells the watches what it has done.
using Arguments = std::array<uint64_t, 6>;
int intercept(const GpuFunction& function, const Arguments& arguments, FunctionRef<int()> call);

}  // namespace pinwatch::notifier::gpu
