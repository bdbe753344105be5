// State of a thread without thread-local storage. The loader refuses a late dlopen of a library
// that needs static TLS once other libraries have used it up, and the other TLS models allocate at
// a thread's first access, which a hook must not do.
#pragma once

#include <array>
#include <atomic>
#include <utility>

#include "base/range.h"
#include "base/scoped.h"

namespace pinwatch {

// Differs between the threads that are alive, and is never zero.
[[gnu::always_inline]] inline uintptr_t this_thread() {
  return address_of(__builtin_thread_pointer());
}

// A number below 2^bits that spreads addresses evenly.
inline size_t hash_to(unsigned bits, uintptr_t address) {
  return address * 0x9e3779b97f4a7c15 >> (64 - bits);
}

// A value that a thread has while it is inside some section of code. It takes no lock and does not
// allocate, so a signal handler may use it. All bytes zero is its initial state. With hundreds of
// threads inside at once, a further one may get no value.
template <class T>
class PerThread {
 public:
  // Null if the calling thread has none.
  T* find() {
    Bucket& bucket = own_bucket();
    for (size_t way = 0; way < kWays; ++way) {
      if (bucket.threads[way].load(std::memory_order_relaxed) == this_thread()) {
        return &bucket.values[way];
      }
    }
    return nullptr;
  }

  // Sets the thread's value while it lives. Scopes nest.
  class Scope : Immovable {
   public:
    Scope(PerThread& all, T value) : own_(all.find()) {
      Bucket& bucket = all.own_bucket();
      for (size_t way = 0; own_ == nullptr && way < kWays; ++way) {
        uintptr_t free = 0;
        if (!bucket.threads[way].compare_exchange_strong(free, this_thread())) continue;
        claimed_ = &bucket.threads[way];
        own_ = &bucket.values[way];
      }
      if (own_ != nullptr) outer_ = std::exchange(*own_, value);
    }
    ~Scope() {
      if (own_ != nullptr) *own_ = outer_;
      if (claimed_ != nullptr) claimed_->store(0, std::memory_order_release);
    }

    [[nodiscard]] bool has_value() const { return own_ != nullptr; }
    // The value of the enclosing scope, or T{}.
    [[nodiscard]] const T& outer() const { return outer_; }

   private:
    T* own_;
    std::atomic<uintptr_t>* claimed_ = nullptr;  // by the outermost scope
    T outer_{};
  };

 private:
  static constexpr size_t kWays = 8;
  static constexpr unsigned kBucketBits = 6;

  struct alignas(64) Bucket {
    std::array<std::atomic<uintptr_t>, kWays> threads{};  // ~Scope() pairs with Scope()
    std::array<T, kWays> values{};
  };

  Bucket& own_bucket() { return buckets_[hash_to(kBucketBits, this_thread())]; }

  std::array<Bucket, size_t{1} << kBucketBits> buckets_{};
};

}  // namespace pinwatch
