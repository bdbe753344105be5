// Only in libpinwatch.a. The hooks and the threads outlive any handle on the plugin that has linked
// it, so that plugin must never be unloaded. libpinwatch.so has a flag for this from its linker.
#include <dlfcn.h>

#include "base/loader/loader.h"

namespace pinwatch {
namespace {

[[gnu::constructor(104)]] void load() {
  const char* const path = own_object().l_name;  // empty for the program
  if (*path != '\0') dlopen(path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace
}  // namespace pinwatch
