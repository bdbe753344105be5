// The way from a stub to a handler, and from there to the kernel. A thread can be cancelled
// asynchronously in any frame of this file, so none has a destructor.
#include "hooks/system_call.h"

#include <pthread.h>

namespace pinwatch::hooks {
namespace {

constinit FirstHandler own_first{handle};
constinit std::atomic<FirstHandler*> first{&own_first};  // chain_to() pairs with first_handler()
constinit std::atomic<Handler*> next{nullptr};           // chain_to() pairs with forward()

// ThreadSanitizer has a pthread key, whose destructor forgets the thread. glibc discards stacks
// after that, when instrumented code would crash. The main thread has no value for that key.
bool is_forgotten_by_tsan() {
  pthread_key_t key = 0;
  while (key < PTHREAD_KEYS_MAX && pthread_getspecific(key) == nullptr) ++key;
  return key == PTHREAD_KEYS_MAX && sys::thread_id() != sys::process_id();
}

}  // namespace

FirstHandler& first_handler() { return *first.load(std::memory_order_acquire); }

void chain_to(FirstHandler& other_copys) {
  if (&other_copys == &first_handler()) return;
  Handler* theirs = other_copys.load();
  do {
    next.store(theirs);
  } while (!other_copys.compare_exchange_weak(theirs, handle));
  first.store(&other_copys);
}

long forward(const SystemCall& call) {
  if (Handler* const other_copys = next.load(std::memory_order_acquire)) return other_copys(call);
  const auto& [a, b, c, d, e, f] = call.arguments;
  if (call.through != nullptr) return call.through(a, b, c, d, e, f, call.number);
  return sys::call6(call.number, a, b, c, d, e, f);
}

extern "C" {

// The assembly reads this table, which has a byte for each number.
[[gnu::used]] extern constexpr std::array<bool, 512> pinwatch_has_hook = [] {
  std::array<bool, 512> table{};
  for (const long number : kMemoryCalls) table.at(static_cast<size_t>(number)) = true;
  for (const long number : kOtherCalls) table.at(static_cast<size_t>(number)) = true;
  return table;
}();

// Of the hooked calls only fallocate is a cancellation point, and no hook may end halfway.
[[gnu::used]] long pinwatch_run_hook(const SystemCall& call) {
  if (PINWATCH_TSAN && is_forgotten_by_tsan()) return forward(call);
  Handler* const handler = first_handler().load(std::memory_order_acquire);
  if (call.number != SYS_fallocate) return handler(call);
  int previous = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous);
  const long result = handler(call);
  pthread_setcancelstate(previous, nullptr);
  return result;
}

long pinwatch_enter_fallocate(long descriptor, long mode, long offset, long length,
                              SystemCall::Cancellable* through) {
  pthread_testcancel();
  return pinwatch_run_hook({SYS_fallocate, {descriptor, mode, offset, length}, 0, through});
}

}  // extern "C"

}  // namespace pinwatch::hooks
