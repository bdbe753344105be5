// Each way in which libc starts a program. Its own calls between them pass no interposer.
#include <alloca.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "base/export.h"
#include "base/loader/search_order.h"
#include "tools/children/exec.h"

namespace pinwatch::tool {
namespace {

using search_order::next;

// Gives `call` the arguments of execl or its like as an array. It lies on the stack, as libc's
// does.
int with_array(const char* first, va_list rest, auto call) {
  va_list again;
  va_copy(again, rest);
  size_t count = 1;
  for (const char* word = first; word != nullptr; word = va_arg(again, char*)) ++count;
  va_end(again);
  auto** const words = static_cast<char**>(alloca(count * sizeof(char*)));
  words[0] = const_cast<char*>(first);
  va_copy(again, rest);
  for (size_t index = 1; index < count; ++index) words[index] = va_arg(again, char*);
  const int result = call(words, again);
  va_end(again);
  return result;
}

int checked(int error, Start start, const posix_spawnattr_t* attributes) {
  short flags = 0;
  if (attributes != nullptr) posix_spawnattr_getflags(attributes, &flags);
  start.has_begun = true;
  start.resets_user = (flags & POSIX_SPAWN_RESETIDS) != 0;
  if (error == 0) check_start(start);
  return error;
}

}  // namespace

// It has a name of our own, because glibc has the function only from 2.34.
PINWATCH_EXPORT int execute_at(int folder, const char* name, char* const* words,
                               char* const* variables, int flags) noexcept asm("execveat");
int execute_at(int folder, const char* name, char* const* words, char* const* variables,
               int flags) noexcept {
  check_start_at(folder, name, variables);
  return static_cast<int>(syscall(SYS_execveat, folder, name, words, variables, flags));
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved
extern "C" {

PINWATCH_EXPORT int execve(const char* path, char* const* words, char* const* variables) noexcept {
  check_start({path, variables});
  return next<::execve>("execve")(path, words, variables);
}

PINWATCH_EXPORT int execv(const char* path, char* const* words) noexcept {
  check_start({path, environ});
  return next<::execv>("execv")(path, words);
}

PINWATCH_EXPORT int execvpe(const char* name, char* const* words, char* const* variables) noexcept {
  check_start({name, variables, true});
  return next<::execvpe>("execvpe")(name, words, variables);
}

PINWATCH_EXPORT int execvp(const char* name, char* const* words) noexcept {
  check_start({name, environ, true});
  return next<::execvp>("execvp")(name, words);
}

PINWATCH_EXPORT int fexecve(int file, char* const* words, char* const* variables) noexcept {
  check_start_at(file, "", variables);
  return next<::fexecve>("fexecve")(file, words, variables);
}

PINWATCH_EXPORT int execl(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result =
      with_array(first, rest, [&](char** words, va_list) { return execv(path, words); });
  va_end(rest);
  return result;
}

PINWATCH_EXPORT int execlp(const char* name, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result =
      with_array(first, rest, [&](char** words, va_list) { return execvp(name, words); });
  va_end(rest);
  return result;
}

PINWATCH_EXPORT int execle(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_array(first, rest, [&](char** words, va_list after) {
    return execve(path, words, va_arg(after, char**));
  });
  va_end(rest);
  return result;
}

PINWATCH_EXPORT int posix_spawn(pid_t* id, const char* path,
                                const posix_spawn_file_actions_t* actions,
                                const posix_spawnattr_t* attributes, char* const* words,
                                char* const* variables) {
  return checked(
      next<::posix_spawn>("posix_spawn")(id, path, actions, attributes, words, variables),
      {path, variables}, attributes);
}

PINWATCH_EXPORT int posix_spawnp(pid_t* id, const char* name,
                                 const posix_spawn_file_actions_t* actions,
                                 const posix_spawnattr_t* attributes, char* const* words,
                                 char* const* variables) {
  return checked(
      next<::posix_spawnp>("posix_spawnp")(id, name, actions, attributes, words, variables),
      {name, variables, true}, attributes);
}

PINWATCH_EXPORT int system(const char* command) {
  if (command != nullptr) check_start({"/bin/sh", environ});
  return next<::system>("system")(command);
}

PINWATCH_EXPORT FILE* popen(const char* command, const char* mode) {
  check_start({"/bin/sh", environ});
  return next<::popen>("popen")(command, mode);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace pinwatch::tool
