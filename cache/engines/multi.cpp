// Requests for a set of domains and a buffer of any size, at once or in the background.
#include "cache/cache.h"

namespace pinwatch::cache {

// Returns 0 for a buffer that stays in one piece. One that is no larger than a chunk is cut only
// where it crosses the edge of a cached chunk.
size_t Cache::chunk_bytes_for(const Request& request) {
  const size_t largest = std::max(domains_.max_region_bytes(request.domains), page_size());
  const size_t chunk_bytes = std::min(setup_.chunk_bytes, std::bit_floor(largest));
  const Range bytes = request.bytes;
  if (bytes.pages().size() > chunk_bytes) return chunk_bytes;
  if (bytes.start / chunk_bytes == (bytes.end - 1) / chunk_bytes) return 0;
  const std::lock_guard guard(lock_);
  const Region* const chunk = index_.find(bytes, [&](const Region& region) {
    return region.is_chunk && region.valid() && region.has_rights_for(request);
  });
  return chunk != nullptr ? chunk_bytes : 0;
}

// Takes a lease for each piece. It runs on the requesting thread, because a hit and a new watch are
// right only for memory that the caller owns.
int Cache::prepare(Job& job, size_t chunk_bytes) {
  if (const int error = Pieces::cut(job.request.bytes, chunk_bytes, job.pieces)) return error;
  for (Pieces::Item& item : job.pieces->items()) {
    const Request request = job.pieces->request_for(item, job.request);
    if (hit(request, item.lease)) continue;
    if (const int error = request.error_of_a_miss()) return error;
    Choices choices = planner_.choices_for(request);
    CacheGuard guard(lock_, std::defer_lock);
    if (const int error = reserve(guard, request, choices, item.lease)) {
      return reported(guard, request, error);
    }
    item.is_new = region_of(item.lease)->table.domains() == 0;
    item.lacks_keys = true;
    ++job.waiting;
  }
  return 0;
}

int Cache::complete_piece(Request& request, pinwatch_lease& lease) {
  const CallerState caller;
  const trace::Stopwatch stopwatch;
  const Domains::Use use(domains_, request.domains);
  if (!request.narrow_to(domains_.added_by(request.additions, use.got()))) request.domains = 0;
  Choices choices = planner_.choices_for(request);
  CacheGuard guard(lock_);
  return complete(guard, request, choices, lease);
}

int Cache::acquire(Request request, pinwatch_multi_lease& lease) {
  const CallerState caller;
  const Domains::Use use(domains_, request.domains);
  if (!request.narrow_to(use.got())) return -ENODEV;
  if (const size_t chunk_bytes = chunk_bytes_for(request); chunk_bytes == 0) {
    if (const int error = acquire(request, lease.lease)) {
      lease.domains = request.refused;
      return error;
    }
  } else if (!hit(request, lease.lease)) {
    Job job(request);
    if (const int error = prepare(job, chunk_bytes)) return error;
    background_.run(job, !is_adding_keys() && !has_manual_progress());
    return deliver(job, lease);
  }
  const Region& region = *region_of(lease.lease);
  if (!request.narrow_to(request.domains & region.table.domains())) {
    release(lease.lease);
    return -ENODEV;
  }
  lease.domains = request.domains;
  describe_piece(region, request.bytes.pointer(), request.bytes.size(), lease.first);
  return 0;
}

int Cache::start(Request request, uint64_t cookie) {
  const CallerState caller;
  const Domains::Use use(domains_, request.domains);
  if (!request.narrow_to(use.got())) return -ENODEV;
  request.in_background = true;
  request.additions = domains_.additions();
  std::unique_ptr<Job> job(new (std::nothrow) Job(request));
  if (job == nullptr) return -ENOMEM;
  job->cookie = cookie;
  if (const int error = prepare(*job, chunk_bytes_for(request))) return error;
  return background_.start(std::move(job));
}

int Cache::deliver(Job& job, pinwatch_multi_lease& lease) const {
  if (job.is_cancelled()) return job.reason_for_stopping();
  lease.domains = job.refused;
  if (job.error != 0) return job.error;
  if (job.request.in_background && job.may_have_lost_pages()) return -EAGAIN;
  const DomainSet same = domains_.added_by(job.request.additions, job.request.domains);
  return Pieces::deliver(std::move(job.pieces), job.request, same, lease);
}

// For a job that was deferred.
int Cache::acquire_for(const Job& job, pinwatch_multi_lease& lease) {
  Request request = job.request;
  request.in_background = false;
  request.is_in_statistics = true;
  if (!request.narrow_to(domains_.added_by(request.additions, request.domains))) return -ENODEV;
  const int error = acquire(request, lease);
  const bool is_unmapped = error == -EFAULT && !request.bypasses_cache() && !request.is_owned() &&
                           !is_mapped(request.bytes.pages());
  return is_unmapped ? -ECANCELED : error;
}

bool Cache::read(pinwatch_completion& completion) {
  const std::unique_ptr<Job> job = background_.take_completed();
  if (job == nullptr) return false;
  notifier::wait_for_events();
  completion = {};
  completion.cookie = job->cookie;
  completion.status = job->is_deferred && !job->is_cancelled() ? acquire_for(*job, completion.lease)
                                                               : deliver(*job, completion.lease);
  return true;
}

// A new chunk that another request has joined stays.
void Cache::undo(std::unique_ptr<Pieces> pieces) {
  std::unique_lock guard(lock_);
  for (const Pieces::Item& item : pieces->items()) {
    Region* const region = region_of(item.lease);
    if (item.is_new && region != nullptr && region->counted_leases.load() == 1) {
      reclaimer_.retire(*region);
    }
  }
  guard.unlock();
  pieces.reset();
  guard.lock();
  reclaimer_.reclaim(guard);
  reclaimer_.wait_for_batches(guard);
}

}  // namespace pinwatch::cache
