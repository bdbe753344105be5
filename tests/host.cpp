// Runs the `run` function of the library that is its first argument. What it is linked with decides
// how that library, and so pinwatch, comes into the process.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

int main(int argc, char** argv) {
  const int binding = std::getenv("HOST_DEEPBIND") != nullptr ? RTLD_DEEPBIND : 0;
  void* library = argc > 1 ? dlopen(argv[1], RTLD_LAZY | binding) : nullptr;
  void* run = library != nullptr ? dlsym(library, "run") : nullptr;
  if (run == nullptr) {
    std::fprintf(stderr, "host: %s\n", argc > 1 ? dlerror() : "usage: host LIBRARY [ARGS...]");
    return 2;
  }
  return reinterpret_cast<int (*)(int, char**)>(run)(argc - 1, argv + 1);
}
