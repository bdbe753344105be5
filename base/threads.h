#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace pinwatch {

// The stack of a thread that runs only our own code, and the most that any of ours gets.
inline constexpr size_t kSmallStack = size_t{128} << 10;
inline constexpr size_t kLargestStack = size_t{8} << 20;

// Starts a detached thread that takes none of the program's signals, and waits until it runs. It
// ends by itself, and does not keep alive a process whose own threads have all ended. It gets that
// much stack or the default, whichever is less.
bool start_background_thread(const char* name, void (*run)(void*), void* argument,
                             size_t stack = kLargestStack);

// A process has at most one thread for each of these, which runs until it is told to end.
enum class Role : uint8_t { kWorker, kReader, kEventFds, kTrace };

// Does nothing if the thread runs. After a call of `wake`, `run` looks at thread_must_end().
bool start_thread(Role role, void (*run)(), void (*wake)());
bool thread_runs(Role role);
bool thread_must_end(Role role);
// Returns whether a thread ran, and is now gone.
bool end_thread(Role role);
// Ends these threads, and returns what resume_threads() needs to start the same ones again.
uint32_t pause_threads(std::initializer_list<Role> roles);
void resume_threads(uint32_t paused);

// For a new thread that will call a backend. Backends allocate, and an allocator maps a heap at a
// thread's first call. Left until later, that would land in the hole that the program has just
// made, and may be about to fill with MAP_FIXED. The thread's starter waits for this with a
// timeout, because the allocator may want a lock that the starter's caller holds, such as the
// loader's.
void make_own_heap();

// How many threads of both kinds are running. It is never too high.
size_t count_our_threads();
// All that the kernel counts, or zero if /proc cannot be read.
size_t count_threads();
// Whether the caller is the main thread, and there are others which are all ours.
bool is_alone_with_our_threads();

}  // namespace pinwatch
