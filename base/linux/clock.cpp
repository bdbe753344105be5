// Finds the clock that sys::now() reads. Without a vDSO, as under valgrind, that makes a system
// call.
#include "base/linux/sys.h"
#include "base/loader/loader.h"

namespace pinwatch::sys {
namespace {

#if defined(__x86_64__)
constexpr const char* kClockFunction = "__vdso_clock_gettime";
#else
constexpr const char* kClockFunction = "__kernel_clock_gettime";
#endif

[[gnu::constructor(101)]] void load() {
  vdso_clock = reinterpret_cast<ReadClock*>(find_in_library("linux-vdso.so.1", kClockFunction));
}

}  // namespace
}  // namespace pinwatch::sys
