#include "cache/engines/background.h"

#include "base/threads.h"
#include "cache/cache.h"

namespace pinwatch::cache {
namespace {

// A thread waits this long for more work. A call that needs the process to have one thread, such as
// unshare, waits a second for ours to end.
constexpr sys::Nanos kLinger = 100 * sys::kMillisecond;

// A blocking call looks this often whether other jobs have all threads, as when a card hangs.
constexpr sys::Nanos kPatience = 5 * sys::kMillisecond;

PINWATCH_FORK_WIPED(PerThread<bool>, own_threads);

}  // namespace

bool is_background_thread() { return own_threads.find() != nullptr; }

void Background::run(Job& job, bool may_use_threads) {
  if (job.waiting == 0) return;
  const bool is_queued = may_use_threads && job.waiting > 1 && setup_.threads > 1 &&
                         !is_background_thread() && submit(job);
  Guard guard(lock_);
  while (!is_queued && job.waiting != 0) do_piece(guard, job, job.take_piece());
  while (!has_changed_.wait(
      lock_, [&] { return job.is_done(); },
      job.waiting != 0 ? sys::now() + kPatience : sys::kNever)) {
    while (job.waiting != 0 && job.running == 0) take_turn(guard, job);
  }
  guard.unlock();
  conclude(job);
}

int Background::start(std::unique_ptr<Job> job) {
  job->watch();
  if (job->waiting != 0 && cache_.has_manual_progress()) job->defer();
  if (job->waiting == 0) {
    const std::lock_guard guard(lock_);
    unread_.append(*job);
    complete(*job.release());
    return 0;
  }
  if (!submit(*job)) return -EAGAIN;
  static_cast<void>(job.release());  // take_completed() owns it again
  return 0;
}

// False if there is no thread, and none could be started.
bool Background::submit(Job& job) {
  const std::lock_guard one_at_a_time(submitting_);
  Guard guard(lock_);
  work_is_coming_ = true;
  for (bool started = true;
       started && threads_ < std::min(setup_.threads, pieces_ + job.waiting);) {
    ++threads_;
    ++without_a_heap_;
    guard.unlock();
    started = start_background_thread(
        "pinwatch-pin", [](void* self) { static_cast<Background*>(self)->work(); }, this);
    guard.lock();
    if (started) continue;
    --threads_;
    --without_a_heap_;
  }
  has_changed_.wait(
      lock_, [&] { return without_a_heap_ == 0; }, sys::now() + sys::kSecond);
  work_is_coming_ = false;
  if (threads_ == 0) return false;
  pieces_ += job.waiting;
  if (job.request.in_background) {
    ++unfinished_;
    unread_.append(job);
  }
  queue_.append(job);
  has_work_.notify_all();
  return true;
}

// The thread that started this one may be bound to one core, and be polling on it.
void Background::work() {
  sys::call(SYS_sched_setaffinity, 0, sizeof(setup_.cores), &setup_.cores);
  const PerThread<bool>::Scope is_ours(own_threads, true);
  make_own_heap();
  Guard guard(lock_);
  --without_a_heap_;
  has_changed_.notify_all();
  for (;;) {
    has_work_.wait(
        lock_, [&] { return !queue_.empty() || is_cancelling_; }, sys::now() + kLinger);
    if (!queue_.empty()) {
      take_turn(guard, *queue_.first());
    } else if (!work_is_coming_ || is_cancelling_) {
      break;
    }
  }
  --threads_;
  has_changed_.notify_all();
}

// Does the next piece of a job that is in the queue.
void Background::take_turn(Guard& guard, Job& job) {
  Pieces::Item& item = job.take_piece();
  queue_.remove(job);
  if (job.waiting != 0) queue_.append(job);
  ++job.running;
  do_piece(guard, job, item);
  --pieces_;
  --job.running;
  if (!job.is_done()) return;
  if (job.request.in_background) {
    guard.unlock();
    conclude(job);
    guard.lock();
    --unfinished_;
    complete(job);
  }
  has_changed_.notify_all();
}

void Background::do_piece(Guard& guard, Job& job, Pieces::Item& item) {
  const worker::InBackend in_backend;
  if (job.request.in_background) {
    if (is_cancelling_) job.interrupt();
    if (worker::is_exiting() && !job.began_during_exit) job.cancel();
  }
  if (job.error != 0 || job.is_cancelled()) return;
  guard.unlock();
  Request request = job.pieces->request_for(item, job.request);
  const trace::AsIfCalledFrom as_if(job.requested_at);
  const int error = cache_.complete_piece(request, item.lease);
  guard.lock();
  if (error == 0 || job.error != 0) return;
  job.error = error;
  job.refused = request.refused;
}

// The chunks that a cancelled job has finished are still good, and stay cached.
void Background::conclude(Job& job) {
  if (job.is_cancelled()) {
    job.pieces.reset();
  } else if (job.error != 0) {
    cache_.undo(std::move(job.pieces));
  }
}

void Background::complete(Job& job) {
  completed_.append(job);
  event_.show(completed_.empty());
}

std::unique_ptr<Job> Background::take_completed() {
  const std::lock_guard guard(lock_);
  std::unique_ptr<Job> job(completed_.take_first());
  if (job != nullptr) unread_.remove(*job);
  event_.show(completed_.empty());
  return job;
}

int Background::descriptor() {
  const std::lock_guard guard(lock_);
  return event_.open(completed_.empty());
}

bool Background::cancel(uint64_t cookie) {
  const std::lock_guard guard(lock_);
  bool is_known = false;
  unread_.for_each([&](Job& job) {
    if (job.cookie != cookie) return;
    job.cancel();
    is_known = true;
  });
  return is_known;
}

size_t Background::unfinished() {
  const std::lock_guard guard(lock_);
  return unfinished_;
}

bool Background::may_hold_freed_memory() {
  const std::lock_guard guard(lock_);
  bool may = unfinished_ != 0;
  completed_.for_each([&](const Job& job) { may |= job.pieces != nullptr; });
  return may;
}

// Releasing may call a backend, so the jobs leave the queue for that.
void Background::cancel_all() {
  Guard guard(lock_);
  is_cancelling_ = true;
  has_work_.notify_all();
  has_changed_.wait(lock_, [&] { return threads_ == 0; });
  is_cancelling_ = false;
  auto unread = std::exchange(completed_, {});
  guard.unlock();
  unread.for_each([](Job& job) {
    job.interrupt();
    job.pieces.reset();
  });
  guard.lock();
  while (Job* job = unread.take_first()) complete(*job);
}

void Background::close() {
  while (take_completed() != nullptr) {
  }
  event_ = QueueDescriptor();
}

}  // namespace pinwatch::cache
