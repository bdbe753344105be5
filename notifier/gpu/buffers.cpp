#include "notifier/gpu/buffers.h"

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
    if (watches_.first(buffer->key) == nullptr) remove(*buffer);
  }
}

void GpuWatches::restart(Watch& watch, uint64_t only_identity) {
  watch.state_.store(Watch::kUnpublished | Watch::kChecksIdentity);
  watch.outlived_a_buffer_ = false;
  watch.gpu_identity_ = only_identity;
}

int GpuWatches::add(const GpuBuffer& found) {
  if (const Buffer* known = buffers_.first(found.range)) {
    return known->identity == found.identity && known->key == found.range ? 0 : -EAGAIN;
  }
  Buffer* const buffer = pool_.take(arena_);
  if (buffer == nullptr) return -ENOMEM;
  *buffer = {};
  buffer->key = found.range;
  buffer->identity = found.identity;
  buffer->shared = found.shared;
  buffer->loss = kUnseenLoss;
  buffers_.insert(*buffer);
  ++count_;
  return 0;
}

void GpuWatches::remove(Buffer& buffer) {
  --count_;
  buffers_.remove(buffer);
  pool_.give_back(&buffer);
}

// Whichever thread finds that a buffer has gone reports the call that is recorded here.
bool GpuWatches::apply(const Change& change) {
  const bool names_buffers = change.reach == Change::Reach::kGpu;
  buffers_.for_each(change.range, [&](Buffer& buffer) {
    if (buffer.loss.reach == Change::Reach::kGpu && !names_buffers) return;
    buffer.loss = change;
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

std::optional<GpuWatches::Recorded> GpuWatches::first_in(Range range) const {
  const Buffer* buffer = buffers_.first(range);
  if (buffer == nullptr) return std::nullopt;
  return Recorded{buffer->key, buffer->identity};
}

bool GpuWatches::note_gone(const Recorded& gone) {
  Buffer* const buffer = buffers_.first(gone.range);
  if (buffer == nullptr || buffer->identity != gone.identity) return false;
  Change loss = buffer->loss;
  loss.range = buffer->key;
  loss.origin = buffer->origin ? &*buffer->origin : nullptr;
  notify(loss);
  watches_.for_each(loss.range, [&](Watch& watch) { watch.outlived_a_buffer_ |= !loss.certain; });
  remove(*buffer);
  return loss.call == nullptr;
}

void GpuWatches::forget_call(const Change& call) {
  buffers_.for_each(call.range, [&](Buffer& buffer) {
    if (buffer.loss.caller != call.caller || buffer.loss.call != call.call) return;
    buffer.loss = kUnseenLoss;
    buffer.origin.reset();
  });
}

}  // namespace pinwatch::notifier
