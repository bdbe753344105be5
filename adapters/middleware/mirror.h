// Watches for the entries of a middleware's cache, which never says when it drops one. A watch
// stays until its pages change, or until it is the oldest of too many. The middleware is then told
// to drop whatever it has there, and only after that is the watch forgotten.
#pragma once

#include <atomic>

#include "base/arena.h"
#include "base/lock.h"
#include "cache/janitor.h"
#include "notifier/watch.h"

namespace pinwatch::middleware {

// A global. No hook takes its lock, and the middleware may hold any of its own around a call.
class PINWATCH_EXPORT Mirror final : public cache::janitor::Chore {
 public:
  // `drop` runs on the janitor, and wherever tell() is called.
  constexpr Mirror(trace::Kind kind, void (*drop)(Range)) : kind_(kind), drop_(drop) {}

  // Once in each process before any other call. Returns 0 or a negative errno value.
  int start();

  // For a cache that says when it adds an entry, and asks before it uses one.
  bool subscribe(Range entry);
  bool is_valid(Range entry);

  // For a cache that we see only on its way into a lookup. Afterwards it has nothing stale there.
  void prepare_lookup(Range bytes);

  // Has the middleware drop what has changed. Takes no lock of ours, so a hook may call it.
  void tell();

  sys::Nanos tend() override;
  void add_to(cache::janitor::Totals& totals) override;

 private:
  class Entry;
  struct State;

  Entry* add(Range bytes, bool even_if_foreign);
  void forget(Entry& entry);
  [[nodiscard]] State* current_state() const;

  const trace::Kind kind_;
  void (*const drop_)(Range);
  std::atomic<State*> state_{nullptr};  // its memory is wiped by fork
};

}  // namespace pinwatch::middleware
