// The GPU source as the hooks use it.
//
// Interception is *proved* while every way to the driver's functions leads through the hooks: each
// look-up has given one of ours, and the calls of every loaded object have been rebound. At any
// other time, a hit on GPU memory asks the driver for the buffer's identity.
#pragma once

#include <array>

#include "base/export.h"
#include "base/function_ref.h"
#include "notifier/sources/gpu_source.h"

namespace pinwatch::notifier::gpu {

// Every intercepted name starts so. It spares the hook of dlsym a call.
inline constexpr const char* kFunctionPrefix = "cu";

// Null while it is off.
GpuSource* source();
// The same, after a look at the environment. It works before any constructor has run.
GpuSource* source_if_wanted();
// Null also while the program has not loaded the driver.
GpuSource* open_source();

// These work while the source is off, because it can be turned on later.
bool is_driver(std::string_view path);
PINWATCH_EXPORT const GpuFunction* function_named(const char* symbol);
// Some code may have the driver's own function, from now on and in children too.
PINWATCH_EXPORT void note_bypass();
// Interception is not proved from the start of a dlopen until a later call of the same thread shows
// that it has ended.
PINWATCH_EXPORT void note_load();
void note_end_of_load();
// The same, from the hook of dlsym, which may wait for the loader's lock and so can open the
// driver.
PINWATCH_EXPORT void note_look_up();
// For the worker thread. A thread that has ended loads nothing.
void forget_loads_of_ended_threads();

// Whether the caller is the program's only thread. It reads /proc.
bool is_only_thread();

// Rebinds the calls of the objects that are new. False if that must be tried again.
using Rebind = bool();
void set_rebind(Rebind* rebind);

bool is_intercepted();
// The same, after the rebinding that is due.
bool prove_interception();

// Interception is not proved between these two, for a call that may free any buffer.
void begin_unnamed_loss();
void end_unnamed_loss();

// Lets the worker thread know of suspect buffers.
void keep_checking();

// Makes an intercepted call, and tells the watches what it has done.
using Arguments = std::array<uint64_t, 6>;
int intercept(const GpuFunction& function, const Arguments& arguments, FunctionRef<int()> call);

}  // namespace pinwatch::notifier::gpu
