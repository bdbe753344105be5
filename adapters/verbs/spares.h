#pragma once

#include <mutex>

#include "base/containers/thread_records.h"
#include "base/export.h"
#include "base/lock.h"

namespace pinwatch::preload {

// Recycles objects, with no lock as long as a thread gives back about as many as it takes. They are
// never destroyed. A child can still read its parent's, and starts with none of its own. There is
// one for each T, in memory that fork wipes. T has these members:
//
//   T* next_spare
//   T* next_made
//   uint32_t process
template <class T>
class Spares {
 public:
  // Null if there is no memory.
  T* take() {
    Shelf* shelf = own_shelf();
    if (shelf != nullptr && shelf->first != nullptr) return shelf->pop();
    const std::lock_guard guard(lock_);
    while (shelf != nullptr && shelf->count < kBatch && common_.first != nullptr) {
      shelf->push(*common_.pop());
    }
    if (shelf != nullptr && shelf->first != nullptr) return shelf->pop();
    return common_.first != nullptr ? common_.pop() : make();
  }

  void give_back(T& item) {
    Shelf* shelf = own_shelf();
    if (shelf != nullptr && shelf->count < 2 * kBatch) return shelf->push(item);
    const std::lock_guard guard(lock_);
    common_.push(item);
    while (shelf != nullptr && shelf->count > kBatch) common_.push(*shelf->pop());
  }

  // Whether the address lies in one of the objects, of this process or of an ancestor.
  static bool has(const void* address) { return arena.contains(address); }
  [[nodiscard]] bool is_inherited(const T& item) const { return item.process != process_.load(); }

  // Visits the objects in use and the spare ones.
  template <class Visit>
  void for_each(Visit visit) {
    for (T* item = last_made_.load(); item != nullptr; item = item->next_made) visit(*item);
  }

 private:
  static constexpr size_t kBatch = 32;

  // A thread leaves its spares to the next thread that gets its record.
  struct Shelf {
    T* first = nullptr;
    size_t count = 0;

    void push(T& item) {
      item.next_spare = std::exchange(first, &item);
      ++count;
    }
    T* pop() {
      --count;
      return std::exchange(first, first->next_spare);
    }
    static void thread_ends() { own = nullptr; }
  };

  Shelf* own_shelf() {
    if (own != nullptr) return own;
    auto* record = shelves_.claim();
    if (record != nullptr) ThreadRecords<Shelf>::bind_to_this_thread(*record);
    return own = record;
  }

  // Under the lock.
  T* make() {
    T* item = arena.create<T>();
    if (item == nullptr) return nullptr;
    if (process_.load() == 0) process_.store(++processes);
    item->process = process_.load();
    item->next_made = last_made_.load();
    last_made_.store(item);
    return item;
  }

  static inline PINWATCH_THREAD_LOCAL Shelf* own = nullptr;
  static inline constinit Arena arena{Arena::InChild::kInherited};
  static inline constinit uint32_t processes = 0;

  std::atomic<uint32_t> process_{0};
  std::atomic<T*> last_made_{nullptr};  // make() pairs with for_each()
  ThreadRecords<Shelf> shelves_;
  alignas(64) Lock<LockRank::kLeaf> lock_;
  Shelf common_;
};

}  // namespace pinwatch::preload
