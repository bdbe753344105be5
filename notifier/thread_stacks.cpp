#include "notifier/thread_stacks.h"

#include <dlfcn.h>

#include <cerrno>
#include <cstdlib>

#include "notifier/process.h"
#include "runtime/process_threads.h"

namespace pinwatch::notifier {
namespace {

using Records = ThreadRecords<ThreadStack>;

struct Stacks {
  HandoffStack<ThreadStack::Update> updates;
  Lock<LockRank::kLeaf> lock;
  IntervalTree<ThreadStack> tree;
  size_t known = 0;
};
PINWATCH_FORK_WIPED(Stacks, stacks);

void adopt(Records::Record& record, Range stack) {
  record.set_range(stack);
  Records::bind_to_this_thread(record);
}

// On AArch64 a thread's static TLS lies above its thread pointer, and has this many bytes.
constinit size_t tls_above = 0;

#if defined(__aarch64__)
[[gnu::constructor]] void load() {
  size_t alignment = 0;
  void* const ask = dlsym(RTLD_DEFAULT, "_dl_get_tls_static_info");
  if (ask == nullptr) dlerror();
  if (ask != nullptr) reinterpret_cast<void (*)(size_t*, size_t*)>(ask)(&tls_above, &alignment);
}
#endif

// pthread_getattr_np would be exact, but it allocates, and this may be the allocator's own thread.
// The block that glibc maps ends with the thread's descriptor and its static TLS.
const ThreadStack& adopt_new_stack(void* argument) {
  auto& record = *static_cast<Records::Record*>(argument);
  const uintptr_t descriptor = pthread_self();
  const uintptr_t top = std::max({descriptor, address_of(&errno), this_thread() + tls_above - 1});
  adopt(record, {descriptor - std::min(descriptor, record.size), round_up(top + 1, page_size())});
  return record;
}

void* enter(void* argument) {
  const ThreadStack& record = adopt_new_stack(argument);
  return record.routine(record.argument);
}

int enter_c11(void* argument) {
  const ThreadStack& record = adopt_new_stack(argument);
  return record.c11_routine(record.argument);
}

void note_own_stack() {
  if (process.main_thread.load(std::memory_order_relaxed) == this_thread()) return;
  if (const Records::Record* own = Records::own(); own != nullptr && own->claimed.load()) return;
  if (sys::thread_id() == sys::process_id()) {
    return process.main_thread.store(this_thread(), std::memory_order_relaxed);
  }
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return;
  void* low = nullptr;
  size_t size = 0;
  pthread_attr_getstack(&attributes, &low, &size);
  pthread_attr_destroy(&attributes);
  if (Records::Record* record = process.stacks.claim()) {
    adopt(*record, Range::clamped(address_of(low), size));
  }
}

size_t stack_size(const pthread_attr_t* attributes) {
  pthread_attr_t defaults;
  pthread_attr_init(&defaults);
  size_t size = 0;
  pthread_attr_getstacksize(attributes != nullptr ? attributes : &defaults, &size);
  pthread_attr_destroy(&defaults);
  return size;
}

// `create` takes a routine and its argument, and returns 0 if the thread has started.
template <class Routine, class Create>
int start_through(Routine* ours, Routine* ThreadStack::*kept, Routine* routine, void* argument,
                  const pthread_attr_t* attributes, Create create) {
  // Both of our libraries can be in the chain of hooks.
  Records::Record* record = routine == ours ? nullptr : process.stacks.claim();
  if (record == nullptr) return create(routine, argument);
  record->*kept = routine;
  record->argument = argument;
  record->size = stack_size(attributes);
  const int error = create(ours, record);
  if (error != 0) Records::give_up(*record);
  return error;
}

}  // namespace

void ThreadStack::set_range(Range stack) {
  start.store(stack.start, std::memory_order_relaxed);
  end.store(stack.end, std::memory_order_relaxed);
  // The record of the thread that called fork is all zero in the child.
  if (update.stack != nullptr && !update.queued.exchange(true)) stacks.updates.push(update);
}

int create_thread(CreateThread* create, pthread_t* thread, const pthread_attr_t* attributes,
                  void* (*routine)(void*), void* argument) {
  return start_through(
      enter, &ThreadStack::routine, routine, argument, attributes,
      [&](auto* first, void* given) { return create(thread, attributes, first, given); });
}

int create_c11_thread(decltype(thrd_create)* create, thrd_t* thread, thrd_start_t routine,
                      void* argument) {
  static_assert(thrd_success == 0);
  return start_through(enter_c11, &ThreadStack::c11_routine, routine, argument, nullptr,
                       [&](auto* first, void* given) { return create(thread, first, given); });
}

bool overlaps_thread_stack(Range range) {
  note_own_stack();
  const std::lock_guard guard(stacks.lock);
  stacks.updates.drain([](ThreadStack::Update& update) {
    ThreadStack& stack = *update.stack;
    update.queued.exchange(false);
    if (!stack.key.empty()) {
      stacks.tree.remove(stack);
      --stacks.known;
    }
    stack.key = {stack.start.load(std::memory_order_relaxed),
                 stack.end.load(std::memory_order_relaxed)};
    if (!stack.key.empty()) {
      stacks.tree.insert(stack);
      ++stacks.known;
    }
  });
  return stacks.tree.first(range) != nullptr;
}

// A thread's list of robust mutexes is in its descriptor, at the top of its stack.
bool has_stack_of_unknown_thread(Range mappings) {
  const size_t threads = count_threads();
  const std::lock_guard guard(stacks.lock);
  if (threads <= stacks.known + 1) return false;
  bool found = false;
  for_each_thread([&](int /*folder*/, const char* name) {
    const int id = std::atoi(name);
    uintptr_t list = 0;
    size_t bytes = 0;
    if (id == sys::process_id() || sys::call(SYS_get_robust_list, id, &list, &bytes) != 0) return;
    const Range top = Range::clamped(list, 1);
    found |= mappings.contains(top) && stacks.tree.first(top) == nullptr;
  });
  return found;
}

}  // namespace pinwatch::notifier
