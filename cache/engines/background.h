#pragma once

#include <mutex>

#include "base/linux/descriptor.h"
#include "base/lock.h"
#include "cache/engines/job.h"
#include "cache/setup.h"

namespace pinwatch::cache {

// The threads that make the keys of a cache's jobs, and the queue of completions. The jobs take
// turns piece by piece, so a small one does not wait for all of a large one.
class Background {
 public:
  Background(Cache& cache, const Setup& setup) : cache_(cache), setup_(setup) {}

  // Returns when the job is done. The calling thread does the work if others would be no faster,
  // or are all busy.
  void run(Job& job, bool may_use_threads);
  // After a success the job comes back from take_completed().
  int start(std::unique_ptr<Job> job);
  std::unique_ptr<Job> take_completed();
  int descriptor();
  // Returns whether any job that has not been taken has the cookie.
  bool cancel(uint64_t cookie);

  // Afterwards no job holds a lease, and there is no thread.
  void cancel_all();
  void close();

  // Whether a job may hold leases on a buffer that the program has freed, which nothing reports.
  bool may_hold_freed_memory();

  // The jobs that were started, and have not completed.
  size_t unfinished();

 private:
  using Guard = std::unique_lock<Lock<LockRank::kLeaf>>;

  bool submit(Job& job);
  void work();
  void take_turn(Guard& guard, Job& job);
  void do_piece(Guard& guard, Job& job, Pieces::Item& item);
  void conclude(Job& job);
  void complete(Job& job);

  Cache& cache_;
  const Setup& setup_;
  Lock<LockRank::kStartUp> submitting_;  // held while threads are started

  Lock<LockRank::kLeaf> lock_;
  Condition has_work_;
  Condition has_changed_;        // a job has ended, or a thread has begun or ended
  List<Job, &Job::link> queue_;  // those that have a waiting piece
  List<Job, &Job::link> completed_;
  List<Job, &Job::link_in_unread> unread_;  // all that start() has taken
  size_t threads_ = 0;
  size_t without_a_heap_ = 0;
  size_t pieces_ = 0;  // waiting or running
  size_t unfinished_ = 0;
  bool work_is_coming_ = false;  // so no thread may end
  bool is_cancelling_ = false;
  QueueDescriptor event_;
};

}  // namespace pinwatch::cache
