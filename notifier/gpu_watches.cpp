#include "notifier/gpu_watches.h"

#include "notifier/registry.h"

namespace pinwatch::notifier {
namespace {

// It is not certain, since the call may have been one that leaves the memory to a stream or to
// another process.
constexpr Change kUnseenLoss{.range = {}, .cause = PINWATCH_FREED, .source = PINWATCH_FROM_DRIVER};

}  // namespace

void GpuWatches::insert(Watch& watch) {
  watch.on_gpu_ = true;
  watches_.insert(watch);
}

void GpuWatches::erase(Watch& watch) {
  watches_.remove(watch);
  for (Range rest = watch.range(); Buffer* buffer = buffers_.first(rest);) {
    rest = rest.after(buffer->key);
    if (buffer->lasts != Lasts::kSuspectUntilGone && watches_.first(buffer->key) == nullptr) {
      remove(*buffer);
    }
  }
}

void GpuWatches::restart(Watch& watch, uint64_t only_identity) {
  watch.state_.store(Watch::kUnpublished | Watch::kChecksIdentity);
  watch.outlived_a_buffer_ = false;
  watch.gpu_identity_ = only_identity;
}

int GpuWatches::add(const GpuBuffer& found, Lasts lasts) {
  int error = 0;
  buffers_.for_each(found.range, [&](Buffer& other) {
    if (other.identity == found.identity && other.key == found.range) return;
    other.was_contradicted |= other.suspicion == 0;
    suspect(other);
    error = -EAGAIN;
  });
  if (error != 0) return error;
  Buffer* buffer = buffers_.first(found.range);
  if (buffer != nullptr && lasts <= buffer->lasts) return 0;
  if (buffer == nullptr) {
    buffer = pool_.take(arena_);
    if (buffer == nullptr) return -ENOMEM;
    *buffer = {};
    buffer->key = found.range;
    buffer->identity = found.identity;
    buffer->shared = found.shared;
    buffer->loss = kUnseenLoss;
    buffers_.insert(*buffer);
  }
  buffer->lasts = lasts;
  suspect(*buffer);
  return 0;
}

void GpuWatches::suspect(Buffer& buffer) {
  if (std::exchange(buffer.suspicion, ++suspicions_) == 0) ++suspects_;
  watches_.for_each(buffer.key,
                    [](Watch& watch) { watch.state_.fetch_or(Watch::kChecksIdentity); });
}

void GpuWatches::remove(Buffer& buffer) {
  if (buffer.suspicion != 0) --suspects_;
  buffers_.remove(buffer);
  pool_.give_back(&buffer);
}

// Whichever thread finds that a buffer has gone reports the call that made it suspect.
bool GpuWatches::apply(const Change& change) {
  const bool names_buffers = change.reach == Change::Reach::kGpu;
  buffers_.for_each(change.range, [&](Buffer& buffer) {
    const bool was_suspect = buffer.suspicion != 0;
    suspect(buffer);
    buffer.was_contradicted = false;
    const bool is_being_freed = buffer.loss.reach == Change::Reach::kGpu;
    if (change.call == nullptr || (is_being_freed && !names_buffers)) return;
    buffer.loss = change;
    if (was_suspect && !names_buffers) buffer.loss.certain = false;  // it may go by another call
    buffer.origin = change.origin != nullptr ? std::optional(*change.origin) : std::nullopt;
  });
  if (!names_buffers) return false;
  Change expected = change;
  expected.stage = Change::Stage::kBefore;
  return notify(expected);
}

bool GpuWatches::notify(const Change& change) {
  bool shown = false;
  watches_.for_each(change.range, [&](Watch& watch) {
    if (!Registry::reaches(change, watch)) return;
    Change own = change;
    own.certain &= !watch.outlived_a_buffer_;
    shown |= Registry::invalidate(watch, own);
    ++notifications_;
  });
  return shown;
}

void GpuWatches::invalidate_shared() {
  buffers_.for_each(Range::everything(), [&](const Buffer& buffer) {
    if (!buffer.shared) return;
    notify({.range = buffer.key,
            .cause = PINWATCH_REQUESTED,
            .source = PINWATCH_FROM_HOOK,
            .stage = Change::Stage::kBefore,
            .reach = Change::Reach::kCached});
  });
}

std::optional<GpuWatches::Suspect> GpuWatches::first_suspect(Range range) const {
  const Buffer* buffer =
      buffers_.find(range, [](const Buffer& other) { return other.suspicion != 0; });
  if (buffer == nullptr) return std::nullopt;
  return Suspect{buffer->key, buffer->identity, buffer->suspicion};
}

bool GpuWatches::settle(const Suspect& suspect, Finding finding) {
  Buffer* const buffer = buffers_.first(suspect.range);
  if (buffer == nullptr || buffer->identity != suspect.identity) return false;
  const bool was_contradicted = std::exchange(buffer->was_contradicted, false);
  if (finding == Finding::kSafe) {
    if (buffer->suspicion == suspect.suspicion && buffer->lasts == Lasts::kWhileWatched) {
      buffer->suspicion = 0;
      --suspects_;
    }
    return false;
  }
  Change loss = buffer->loss;
  loss.range = buffer->key;
  loss.origin = buffer->origin ? &*buffer->origin : nullptr;
  if (finding == Finding::kUnknown) loss.stage = Change::Stage::kBefore;  // which revokes no key
  notify(loss);
  if (finding == Finding::kUnknown) return false;
  watches_.for_each(loss.range, [&](Watch& watch) { watch.outlived_a_buffer_ |= !loss.certain; });
  remove(*buffer);
  return was_contradicted;
}

void GpuWatches::clear_watches(Range range) {
  watches_.for_each(range, [&](Watch& watch) {
    if (checks_identity(watch) && !first_suspect(watch.range())) {
      watch.state_.fetch_and(~Watch::kChecksIdentity);
    }
  });
}

void GpuWatches::forget_call(Range range, const char* call) {
  buffers_.for_each(range, [&](Buffer& buffer) {
    if (buffer.loss.call != call || buffer.lasts == Lasts::kSuspectUntilGone) return;
    buffer.loss = kUnseenLoss;
    buffer.origin.reset();
  });
}

}  // namespace pinwatch::notifier
