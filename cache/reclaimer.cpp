#include "cache/reclaimer.h"

namespace pinwatch::cache {

void Reclaimer::add_to(Batch& batch, Region& region) {
  PINWATCH_ASSERT(!region.has_counted_lease() && region.stage != Region::Stage::kIndexed);
  batch.regions.append(region);
  if (!region.transient) leaving_.add(region);
}

void Reclaimer::take_retired(Batch& batch, FunctionRef<bool(const Region&)> is_leased) {
  retired_.for_each([&](Region& region) {
    if (is_leased(region)) return;
    retired_.remove(region);
    add_to(batch, region);
  });
}

void Reclaimer::take_failed(Batch& batch, size_t most) {
  for (; most != 0 && !failed_.empty(); --most) add_to(batch, *failed_.take_first());
}

int Reclaimer::run(CacheGuard& guard, Batch& batch, FunctionRef<int(Region&)> deregister,
                   FunctionRef<void(Region&, int)> done) {
  if (batch.regions.empty()) return 0;
  const CallerState caller;
  batch.number = ++batches_begun_;
  batches_.append(batch);
  int error = 0;
  while (Region* region = batch.regions.take_first()) {
    guard.unlock();
    const int result = deregister(*region);
    guard.lock();
    if (!region->transient) leaving_.remove(*region);
    if (result != 0) {
      error = last_error_ = result;
      failed_.append(*region);
    }
    done(*region, result);
  }
  batches_.remove(batch);
  batch_done_.notify_all();
  return error;
}

// It skips the calling thread's own batch, because a backend's callback may be the caller.
void Reclaimer::wait_for_batches(CacheGuard& guard, sys::Nanos timeout) {
  if (batches_.empty()) return;
  const uint64_t last = batches_begun_;
  const auto done = [&] {
    bool waiting = false;
    batches_.for_each([&](const Batch& batch) {
      waiting |= batch.number <= last && pthread_equal(batch.thread, pthread_self()) == 0;
    });
    return !waiting;
  };
  batch_done_.wait(*guard.mutex(), done, timeout == sys::kNever ? timeout : sys::now() + timeout);
}

void Reclaimer::schedule_retry(sys::Nanos now) {
  if (failed_.empty()) {
    retry_delay_ = 0;
    next_retry_ = sys::kNever;
  } else if (now >= next_retry_ || next_retry_ == sys::kNever) {
    retry_delay_ = std::clamp(2 * retry_delay_, 100 * sys::kMillisecond, 10 * sys::kSecond);
    next_retry_ = now + retry_delay_;
  }
}

}  // namespace pinwatch::cache
