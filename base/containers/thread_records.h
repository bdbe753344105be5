#pragma once

#include <pthread.h>

#include <new>

#include "base/containers/arena.h"
#include "base/containers/handoff_stack.h"

namespace pinwatch {

// Records that each belong to one thread at a time and that any thread reads without a lock. They
// are never freed: the record of a thread that has ended goes to the next thread that needs one. T
// has a member function `void thread_ends()`, which runs on the thread.
template <class T>
class ThreadRecords {
 public:
  struct Record : T {
    std::atomic<bool> claimed{true};  // give_up() pairs with claim(); a fork wipes it to false
    Record* next_in_stack = nullptr;
  };

  // Null if there is no memory.
  Record* claim() {
    pthread_once(&once, [] { has_key = pthread_key_create(&key, &end) == 0; });
    for (Record* record = first(); record != nullptr; record = record->next_in_stack) {
      // Pairs with the store in give_up().
      if (!record->claimed.load(std::memory_order_relaxed) &&
          !record->claimed.exchange(true, std::memory_order_acquire)) {
        return record;
      }
    }
    void* memory = map_private(sizeof(Record));
    if (memory == nullptr) return nullptr;
    auto* record = new (memory) Record;
    records_.push(*record);
    return record;
  }

  static void give_up(Record& record) { record.claimed.store(false, std::memory_order_release); }

  // Gives the record up when the calling thread ends. It may allocate, so no hook calls it.
  static void bind_to_this_thread(Record& record) {
    if (has_key.load()) pthread_setspecific(key, &record);
  }

  // The record that is bound to the calling thread, or null. In the child of a fork it is wiped.
  static Record* own() {
    return has_key.load() ? static_cast<Record*>(pthread_getspecific(key)) : nullptr;
  }

  [[nodiscard]] Record* first() const { return records_.top(); }

 private:
  static void end(void* value) {
    auto* record = static_cast<Record*>(value);
    record->thread_ends();
    give_up(*record);
  }

  static inline constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  static inline constinit pthread_key_t key = 0;
  static inline constinit std::atomic<bool> has_key{false};  // claim() pairs with own(), for `key`

  HandoffStack<Record> records_;
};

}  // namespace pinwatch
