#pragma once

#include "cache/engines/pieces.h"
#include "runtime/worker.h"
#include "trace/trace.h"

namespace pinwatch::cache {

// One request, and the pieces of it that lack keys. Its own watch is armed only in the background,
// where the program may free the buffer meanwhile. That watch only cancels the request: the
// regions' watches keep stale keys out of the cache.
class Job final : public notifier::Watch {
 public:
  explicit Job(const Request& whole) : request(whole) { request.cancelled = &stops_; }
  ~Job();

  // On the requesting thread. The first may defer the job too.
  void watch();
  void defer();

  // Both stop the work. An interrupted job is worth starting again. cancel() is true the first
  // time.
  void interrupt() { stops_ |= kInterrupted; }
  bool cancel() { return (stops_.fetch_or(kFinal) & kFinal) == 0; }
  [[nodiscard]] int reason_for_stopping() const { return stops_ >= kFinal ? -ECANCELED : -EAGAIN; }
  [[nodiscard]] bool is_cancelled() const { return stops_.load() != 0; }

  // For one that has all its keys. With the module, the job's own watch sees no raw discard.
  [[nodiscard]] bool may_have_lost_pages() const;

  // The next piece that lacks keys. There must be one.
  Pieces::Item& take_piece();

  Request request;
  const trace::Stack requested_at = trace::current_stack();
  const bool began_during_exit = worker::is_exiting();
  uint64_t cookie = 0;
  // It is registered when its completion is read, because nothing would report a change of its
  // memory, or because the cache has manual progress.
  bool is_deferred = false;
  std::unique_ptr<Pieces> pieces;

  // While threads work on it, the rest is under their lock.
  size_t waiting = 0;  // the pieces that no thread has taken
  size_t running = 0;
  [[nodiscard]] bool is_done() const { return waiting == 0 && running == 0; }
  int error = 0;  // the first
  DomainSet refused = 0;
  ListLink<Job> link;
  ListLink<Job> link_in_unread;

 private:
  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override {
    return {.range = request.bytes, .kind = trace::Kind::kRequest};
  }
  [[nodiscard]] bool waits_for_unmap() const override { return true; }
  // As a lease is, a request is its caller's word that nobody truncates the memory meanwhile.
  [[nodiscard]] bool needs_only_unmaps(const notifier::MappingInfo& /*memory*/) const override {
    return true;
  }

  size_t next_ = 0;
  enum : uint8_t { kInterrupted = 1, kFinal = 2 };
  std::atomic<uint8_t> stops_{0};  // cancel() pairs with is_cancelled()
  std::atomic<bool> missed_events_{false};
};

}  // namespace pinwatch::cache
