// glibc discards and unmaps the stacks of threads without calling any hook, and nothing tells such
// a mapping from any other. So each thread notes where its stack is.
#pragma once

#include <pthread.h>
#include <threads.h>

#include <atomic>

#include "base/export.h"
#include "base/interval_tree.h"

namespace pinwatch::notifier {

// Its node in the tree of stacks is brought up to date by the next miss.
struct ThreadStack : IntervalNode<ThreadStack> {
  struct Update {
    ThreadStack* stack = nullptr;
    std::atomic<bool> queued{false};  // set_range() pairs with overlaps_thread_stack()
    Update* next_in_stack = nullptr;
  } update{this};

  // Relaxed: memory of this stack reaches another thread only through the program's own ordering.
  std::atomic<uintptr_t> start{0};
  std::atomic<uintptr_t> end{0};

  // For the thread that is about to start.
  void* (*routine)(void*) = nullptr;
  thrd_start_t c11_routine = nullptr;
  void* argument = nullptr;
  size_t size = 0;

  void set_range(Range stack);
  void thread_ends() { set_range({}); }
};

using CreateThread = int(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);

// Calls `create` for a thread that first notes its stack.
PINWATCH_EXPORT int create_thread(CreateThread* create, pthread_t* thread,
                                  const pthread_attr_t* attributes, void* (*routine)(void*),
                                  void* argument);

PINWATCH_EXPORT int create_c11_thread(decltype(thrd_create)* create, thrd_t* thread,
                                      thrd_start_t routine, void* argument);

// Knows the threads that the two functions above started, and those that have called it themselves.
// It may allocate. The main thread's stack does not count, because it is never unmapped.
bool overlaps_thread_stack(Range range);

// For the threads that glibc starts by itself, as for SIGEV_THREAD. It asks the kernel, and must
// follow overlaps_thread_stack().
bool has_stack_of_unknown_thread(Range mappings);

}  // namespace pinwatch::notifier
