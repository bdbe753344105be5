// The writing end of the trace. With no tool listening it costs two loads.
#pragma once

#include <optional>

#include "base/containers/per_thread.h"
#include "base/export.h"
#include "base/linux/sys.h"
#include "trace/format.h"

namespace pinwatch::trace {

// Never null. A tool's is set before the program starts, and kept across fork. Pairs with use().
PINWATCH_EXPORT extern std::atomic<void*> current_ring;

inline Ring& ring() { return *static_cast<Ring*>(current_ring.load(std::memory_order_acquire)); }
inline bool active() { return ring().listening.load(std::memory_order_relaxed); }
inline bool wants_all_changes() { return ring().all_changes.load(std::memory_order_relaxed); }

// At load. Maps the ring of the tool that the environment names.
// Without a tool, events go to the file, unless its name is null.
void attach(const char* file_name, uint32_t stack_depth, bool is_sanitized);
// Once in each process. Starts to write the file, and offers a Status to the tool.
void start();
PINWATCH_EXPORT void flush();  // at exit

// Null if there was no memory or descriptor for it.
Status* own_status();
// In the child of a fork, whose Status would be its parent's.
void drop_status();

// Tells the user something, in one line. It is not for a hook.
PINWATCH_EXPORT void log(const char* message);

// Unwinding must wait while another thread forks, or keeps the lock of the loader's list. A hook
// goes without a stack then, since that thread may want a lock of malloc's that the hook is under.
enum class Caller : bool { kMayBeAHook, kMayWait };

// capture() unwinds, so no lock that a hook takes may be held around it.
PINWATCH_EXPORT Origin capture(Caller caller = Caller::kMayBeAHook);
// Empty unless a tool listens.
inline Origin captured(Caller caller = Caller::kMayBeAHook) {
  return active() ? capture(caller) : Origin{};
}

// Does the same far faster, for a caller that is not inside a hook. kNone unless a tool listens.
PINWATCH_EXPORT Stack current_stack();

// While it lives, those two give its thread this stack. It is for a call that the program made
// earlier, and that pinwatch has put off.
class AsIfCalledFrom {
 public:
  PINWATCH_EXPORT explicit AsIfCalledFrom(Stack stack);

 private:
  PerThread<Stack>::Scope scope_;
};

// It adds the time, the process and the rank. It does nothing unless a tool listens.
PINWATCH_EXPORT void write(const Event& event);

// Counts a lookup that was slow, for the summary and for `pinwatch top`. It may unwind.
PINWATCH_EXPORT void slowdown(Reason reason);

// Counts transfers that the sanitizer follows.
PINWATCH_EXPORT void followed(Kind holder, uint64_t transfers);
// Names what it cannot follow. It unwinds.
PINWATCH_EXPORT void unfollowed(Gap gap, uint64_t number = 0);

PINWATCH_EXPORT void count_registration();
void memory_change(const MemoryChange& change);
void invalidation(const MemoryChange& change, const Registration& registration,
                  Stack registered_at);

struct Timing {
  sys::Nanos started = 0;
  bool inner = false;  // the registration serves another one, which is timed too
};

// Lives while its thread registers, so that registered() knows how long that took.
class Stopwatch {
 public:
  PINWATCH_EXPORT Stopwatch();

 private:
  std::optional<PerThread<Timing>::Scope> scope_;
};

// Whether the thread's registration serves another one, which is reported too.
bool is_inner_registration();

// These do nothing unless a tool listens. The first unwinds, and returns the stack.
PINWATCH_EXPORT Stack registered(const Registration& registration, bool pins,
                                 bool in_background = false);
PINWATCH_EXPORT void deregistered(const Registration& registration, bool pins);

}  // namespace pinwatch::trace
