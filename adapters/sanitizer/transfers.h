// The transfers that are in flight. Each adapter knows how its own begin and end.
#pragma once

#include <optional>

#include "adapters/sanitizer/lock.h"
#include "adapters/sanitizer/records.h"
#include "trace/trace.h"

namespace pinwatch::sanitizer {

// Transfers in the order of their posts. Every function needs the lock. All bytes zero is an empty
// queue.
class Queue {
 public:
  [[nodiscard]] size_t size() const { return size_; }

  // The oldest that `accept` is true of.
  template <class Accept>
  Transfer* find(Accept accept) const {
    Transfer* transfer = transfers_.first();
    while (transfer != nullptr && !accept(*transfer)) transfer = Transfers::next(*transfer);
    return transfer;
  }

  // Ends the oldest for as long as `has_ended` is true of it.
  template <class HasEnded>
  void end_while(HasEnded has_ended) {
    while (!transfers_.empty() && has_ended(*transfers_.first())) end(*transfers_.first());
  }

  PINWATCH_EXPORT void end_all();
  // The requests whose serials are from `first` to `last`.
  void end_between(uint64_t first, uint64_t last);
  // Every request with this id. It does not find those of verbs, which complete in order.
  PINWATCH_EXPORT void end_all_with(uint64_t id);
  // Every request with this context.
  void end_all_of(const void* context);
  // Only the oldest request with this id, which may be one of verbs.
  void end_oldest_with(uint64_t id);

 private:
  friend class Post;
  using Transfers = List<Transfer, &Transfer::in_queue>;

  void end(Transfer& transfer);

  Transfers transfers_;
  size_t size_ = 0;
};

// Lives while one call of the program is recorded, and holds the lock. A request must be recorded
// before it is posted, because another thread may see its completion at once.
class Post : Immovable {
 public:
  enum class Buffers : bool { kNone, kSome };  // whether the call names any
  PINWATCH_EXPORT explicit Post(Buffers buffers = Buffers::kSome);
  PINWATCH_EXPORT ~Post();

  PINWATCH_EXPORT void add(Queue& queue, const Request& request, Range bytes, Key* key = nullptr);
  // For bytes that a key names. It also checks that they still have their pages, and does only that
  // if the queue is null.
  void add(Queue* queue, const Request& request, Range named, uintptr_t owner, uint32_t lkey);

  // For a caller that counts its transfer only once the call has succeeded.
  void count_nothing() { followed_ = 0; }

 private:
  trace::Stack stack_{};
  std::optional<trace::Event> stale_use_;
  trace::Kind holder_{};
  uint64_t followed_ = 0;
  uint64_t last_serial_ = UINT64_MAX;
  std::optional<Locked> locked_;
};

// For a gap that each call would meet again. The lock must not be held.
template <trace::Gap kGap>
void name_once(uint64_t number = 0) {
  static constinit std::atomic_flag is_named;
  if (!is_named.test_and_set()) trace::unfollowed(kGap, number);
}

// These two need the lock. If a transfer is in flight there, they return the error for
// report_release(). No transfer causes more than one error.
std::optional<trace::Event> release_transfers_in(Range bytes);
std::optional<trace::Event> release_transfers_of(Key& key);

// Adds the calling thread's stack to an error, if there is one, and writes it to the trace.
void report_release(std::optional<trace::Event> error, uint32_t cause);

}  // namespace pinwatch::sanitizer
