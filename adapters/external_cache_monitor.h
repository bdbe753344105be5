// Watches for the entries of a middleware's cache, which never says when it drops one. A watch
// stays until its pages change, or until it is the oldest of too many. The middleware is then told
// to drop whatever it has there, and only after that is the watch forgotten.
#pragma once

#include "base/containers/arena.h"
#include "base/lock.h"
#include "notifier/watch.h"
#include "runtime/worker.h"

namespace pinwatch::middleware {

// Each is a global. No hook takes its lock, and the middleware may hold any of its own around a
// call.
class ExternalCacheMonitor : public worker::Task {
 public:
  enum class Drops : bool { kOnAnyThread, kOnlyInLookups };
  constexpr explicit ExternalCacheMonitor(trace::Kind kind, Drops drops = Drops::kOnAnyThread)
      : kind_(kind), drops_(drops) {}

  // Once in each process before any other call. Returns 0 or a negative errno value.
  PINWATCH_EXPORT int start();

  // For a cache that says when it adds an entry, and asks before it uses one.
  bool subscribe(Range entry);
  bool is_valid(Range entry);

  // For a cache that we see only around a lookup, which includes each of its misses. After
  // prepare_lookup() it has no stale entry in the range. After finish_lookup() it has no unwatched
  // one there.
  struct Lookup {
    Range bytes;
    uint64_t changes = 0;
    bool watched = false;
    bool added = false;  // it has started a watch
  };
  PINWATCH_EXPORT Lookup prepare_lookup(Range bytes);
  PINWATCH_EXPORT void finish_lookup(const Lookup& lookup);

  // Returns once the middleware has dropped what has changed. A hook may call it.
  PINWATCH_EXPORT void notify();

  PINWATCH_EXPORT sys::Nanos run() override;
  PINWATCH_EXPORT void add_to(trace::Totals& totals) override;

 protected:
  ~ExternalCacheMonitor() = default;

  // Has the middleware drop its entries there. It runs wherever notify() is called.
  virtual void drop(Range pages) = 0;

 private:
  class Entry;
  struct State;

  Entry* add(Range bytes, bool around_lookup);
  Range first_unwatched(Range bytes);
  [[nodiscard]] State* current_state() const;

  const trace::Kind kind_;
  const Drops drops_;
  std::atomic<State*> state_{nullptr};  // wiped by fork; start() pairs with current_state()
};

}  // namespace pinwatch::middleware
