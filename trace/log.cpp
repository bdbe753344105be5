// pinwatch's messages, on stderr or to the program's callback.
#include <pinwatch/pinwatch.h>

#include <cstdio>
#include <mutex>

#include "base/containers/arena.h"
#include "base/linux/descriptor.h"
#include "base/lock.h"
#include "trace/trace.h"

namespace pinwatch::trace {
namespace {

PINWATCH_FORK_WIPED(Lock<LockRank::kLeaf>, lock);  // for the next two, and around each message
using Callback = void(void* context, const char* message);
constinit Callback* callback = nullptr;
constinit void* callbacks_context = nullptr;

}  // namespace

void log(const char* message) {
  const CallerState caller;
  const checks::NotInHook runs_the_programs_code;
  const std::lock_guard guard(lock);
  if (callback != nullptr) return callback(callbacks_context, message);
  std::array<char, 512> line{};
  std::snprintf(line.data(), line.size(), "pinwatch: %.500s\n", message);
  write_without_signals(STDERR_FILENO, line.data());
}

extern "C" PINWATCH_EXPORT void pinwatch_set_log(Callback* log, void* context) {
  const std::lock_guard guard(lock);
  callback = log;
  callbacks_context = context;
}

}  // namespace pinwatch::trace
