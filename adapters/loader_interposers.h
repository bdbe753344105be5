// Where the adapter for libibverbs extends the interposers on the loader.
#pragma once

namespace pinwatch::preload {

struct LoaderExtensions {
  // Gets what dlsym or dlvsym found in one library under a name that starts with "ibv_", and
  // returns what the caller is to be given.
  void* (*stand_in)(const char* name, void* found) = nullptr;
  // Called before each dlopen, and before each look-up in one library. Any earlier dlopen of the
  // thread has ended then, or is running constructors.
  void (*before_call)(bool is_deep_load) = nullptr;
};

// It is set before the program starts.
inline constinit LoaderExtensions loader_extensions;

}  // namespace pinwatch::preload
