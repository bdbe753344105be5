// Another preload, which wraps verbs as a profiler does. It finds one function by RTLD_NEXT, and
// the others by version and in the library.
#include <dlfcn.h>

#include "tests/adapters/copies/verbs.h"

#pragma GCC visibility push(default)
extern "C" {

int wrapped_calls = 0;

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  ++wrapped_calls;
  return reinterpret_cast<decltype(&ibv_reg_mr)>(dlsym(RTLD_NEXT, __func__))(pd, addr, length,
                                                                             access);
}

int ibv_dereg_mr(ibv_mr* mr) {
  ++wrapped_calls;
  return reinterpret_cast<decltype(&ibv_dereg_mr)>(dlvsym(RTLD_NEXT, __func__, "IBVERBS_1.1"))(mr);
}

ibv_context* ibv_open_device(ibv_device* device) {
  ++wrapped_calls;
  void* const library = dlopen("libibverbs.so.1", RTLD_NOW);
  return reinterpret_cast<decltype(&ibv_open_device)>(dlsym(library, __func__))(device);
}

}  // extern "C"
#pragma GCC visibility pop
