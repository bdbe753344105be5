// Finds the clock that sys::now() reads. Without a vDSO, as under valgrind, that makes a system
// call.
#include <dlfcn.h>

#include "base/scoped.h"
#include "base/sys.h"

namespace pinwatch::sys {
namespace {

#if defined(__x86_64__)
constexpr const char* kClockFunction = "__vdso_clock_gettime";
#else
constexpr const char* kClockFunction = "__kernel_clock_gettime";
#endif

[[gnu::constructor(101)]] void load() {
  const SavedErrno saved;
  if (void* const vdso = dlopen("linux-vdso.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    vdso_clock = reinterpret_cast<ReadClock*>(dlsym(vdso, kClockFunction));
  }
  if (vdso_clock == nullptr) dlerror();
}

}  // namespace
}  // namespace pinwatch::sys
