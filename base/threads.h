#pragma once

#include <pthread.h>

#include <atomic>

namespace pinwatch {

// As pthread_create, but with no more than 8 MiB of stack, however high `ulimit -s` is.
bool create_own_thread(pthread_t& thread, void* (*routine)(void*), void* argument);

// Starts a detached thread that takes none of the program's signals, and waits until it runs. With
// `wake` the thread can be ended and restarted: after that call, `run` checks whether it must end.
bool start_background_thread(const char* name, void (*run)(), void (*wake)() = nullptr);

// The same for a thread that ends by itself when it has no work.
bool start_background_thread(const char* name, void (*run)(void*), void* argument);

// For a new thread that will call a backend. Backends allocate, and an allocator maps a heap at a
// thread's first call. Left until later, that would land in the hole that the program has just
// made, and may be about to fill with MAP_FIXED. The thread's starter waits for this with a
// timeout, because the allocator may want a lock that the starter's caller holds, such as the
// loader's.
void make_own_heap();

bool background_threads_must_end();

// For the threads that have a `wake`. The caller must be the program's only thread.
bool end_background_threads();
void restart_background_threads();

// In the child of a fork.
void forget_background_threads();

// How many of those are running. It is never too high.
extern std::atomic<int> background_threads;  // publishes nothing

}  // namespace pinwatch
