// For test programs that get pinwatch by LD_PRELOAD, and do not link it.
#pragma once

#include <dlfcn.h>
#include <pinwatch/pinwatch.h>

namespace pinwatch::test {

inline int call_preloaded(const char* name) {
  return reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, name))();
}

inline bool has_kernel_source() {
  return (call_preloaded("pinwatch_features") & PINWATCH_HAS_KERNEL) != 0;
}

}  // namespace pinwatch::test
