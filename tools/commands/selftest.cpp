// `pinwatch selftest` is a program of its own, because it links the library and libibverbs.
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "tools/commands/commands.h"
#include "tools/failure.h"

namespace pinwatch::tool {
namespace {

// The function is the newest that the selftest needs.
bool has_libibverbs() {
  void* const library = dlopen("libibverbs.so.1", RTLD_LAZY);
  return library != nullptr && dlsym(library, "ibv_reg_mr_iova2") != nullptr;
}

}  // namespace

int selftest(char** arguments) {
  namespace fs = std::filesystem;
  const fs::path folder =
      fs::read_symlink("/proc/self/exe").parent_path() / PINWATCH_BIN_TO_LIBEXEC / "pinwatch";
  fs::path program = folder.lexically_normal() / "selftest";
  if (!fs::exists(program) || !has_libibverbs()) program += "-without-verbs";
  execv(program.c_str(), arguments);
  throw Failure(kToolFailed, "cannot run " + program.string(), errno);
}

}  // namespace pinwatch::tool
