#pragma once

#include <atomic>
#include <utility>

namespace pinwatch {

// Passes objects from any thread, even from a hook or a signal handler, to a consumer. It takes no
// lock, does not allocate, and is empty when all its bytes are zero. T has a member `T*
// next_in_stack`, so an object can be in only one stack at a time.
template <class T>
class HandoffStack {
 public:
  void push(T& item) {
    item.next_in_stack = top_.load(std::memory_order_relaxed);
    while (!top_.compare_exchange_weak(item.next_in_stack, &item)) {
    }
  }

  // The newest item. Following `next_in_stack` from it is safe in a stack that is never drained.
  [[nodiscard]] T* top() const { return top_.load(); }

  // Visits and removes every item, the newest first. `visit` may free its item or push it again.
  template <class Visit>
  void drain(Visit visit) {
    T* item = top() != nullptr ? top_.exchange(nullptr) : nullptr;
    while (item != nullptr) visit(*std::exchange(item, item->next_in_stack));
  }

 private:
  std::atomic<T*> top_{nullptr};  // push() pairs with top() and drain()
};

}  // namespace pinwatch
