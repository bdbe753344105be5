// What the preload needs of grants: windows that are bound and taken back through a queue pair of
// our own, so that a key begins and ends inside one call. Any thread may call these, but no hook.
#pragma once

#include <pinwatch/pinwatch.h>

#include "base/export.h"
#include "base/function_ref.h"
#include "base/range.h"

namespace pinwatch::grants {

// mlx5 refuses to bind a longer window, and no attribute of a device says so.
inline constexpr size_t kLongestWindow = size_t{2} << 30;

class Binder;
struct Window;

// For a cache over libibverbs. Null if there is no memory.
PINWATCH_EXPORT Binder* open_binder(pinwatch_cache& cache);
// -EBUSY while a window is bound.
PINWATCH_EXPORT int close_binder(Binder& binder);

struct Binding {
  Binder* binder = nullptr;
  Window* window = nullptr;
  uint32_t rkey = 0;
};

// `pin` is called once a window is ready, and gives the leased region to bind it over, or null.
// Returns null if the key works, and otherwise the reason for the user.
PINWATCH_EXPORT const char* bind(Binder& binder, Range bytes, uint32_t rights,
                                 FunctionRef<const pinwatch_region*()> pin, Binding& binding);
// Ends the key with no lock and no work request, for the worker thread. unbind() must still follow.
PINWATCH_EXPORT int revoke(Binding& binding);
// After a success the key no longer works, and the binding is empty.
PINWATCH_EXPORT int unbind(Binding& binding);

}  // namespace pinwatch::grants
