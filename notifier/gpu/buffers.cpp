#include "notifier/gpu/buffers.h"

namespace pinwatch::notifier::gpu {
namespace {

// The loss is not certain, since the call may have been one that leaves the memory to a stream or
// to another process.
constexpr Change kUnseenLoss{.range = {}, .cause = PINWATCH_FREED, .source = PINWATCH_FROM_DRIVER};

}  // namespace

PINWATCH_FORK_WIPED(Buffers, buffers);

void Buffers::remove_unwatched(Range range) {
  const auto is_on_gpu = [](const Watch& watch) { return watch.on_gpu_; };
  for (Range rest = range; Buffer* buffer = buffers_.first(rest);) {
    rest = rest.after(buffer->key);
    if (registry.watches().find(buffer->key, is_on_gpu) == nullptr) remove(*buffer);
  }
}

void Buffers::restart(Watch& watch, uint64_t only_identity) {
  watch.state_.store(Watch::kUnpublished | Watch::kChecksIdentity);
  watch.outlived_a_buffer_ = false;
  watch.gpu_identity_ = only_identity;
}

int Buffers::add(const GpuBuffer& found) {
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

void Buffers::remove(Buffer& buffer) {
  --count_;
  buffers_.remove(buffer);
  pool_.give_back(&buffer);
}

// Whichever thread finds that a buffer has gone reports the call that is recorded here.
void Buffers::expect(const Change& call) {
  const bool names_buffers = call.range != Range::everything();
  buffers_.for_each(call.range, [&](Buffer& buffer) {
    const bool was_named = buffer.loss.call != nullptr && buffer.loss.range != Range::everything();
    if (was_named && !names_buffers) return;
    buffer.loss = call;
    buffer.origin = call.origin != nullptr ? std::optional(*call.origin) : std::nullopt;
  });
  Change expected = call;
  expected.stage = Change::Stage::kBefore;
  if (names_buffers) notify(expected);
}

void Buffers::notify(const Change& change) {
  registry.watches().for_each(change.range, [&](Watch& watch) {
    if (!watch.on_gpu_ || (change.reach == Change::Reach::kCached && watch.waits_for_unmap())) {
      return;
    }
    Change own = change;
    own.certain &= !watch.outlived_a_buffer_;
    Registry::invalidate(watch, own);
    ++notifications_;
  });
}

void Buffers::invalidate_shared() {
  buffers_.for_each(Range::everything(), [&](const Buffer& buffer) {
    if (!buffer.shared) return;
    notify(Change::precaution(buffer.key, PINWATCH_FROM_HOOK, Change::Reach::kCached,
                              Change::Stage::kBefore));
  });
}

std::optional<Buffers::Recorded> Buffers::first_in(Range range) const {
  const Buffer* buffer = buffers_.first(range);
  if (buffer == nullptr) return std::nullopt;
  return Recorded{buffer->key, buffer->identity};
}

bool Buffers::note_gone(const Recorded& gone) {
  Buffer* const buffer = buffers_.first(gone.range);
  if (buffer == nullptr || buffer->identity != gone.identity) return false;
  Change loss = buffer->loss;
  loss.range = buffer->key;
  loss.origin = buffer->origin ? &*buffer->origin : nullptr;
  notify(loss);
  registry.watches().for_each(loss.range,
                              [&](Watch& watch) { watch.outlived_a_buffer_ |= !loss.certain; });
  remove(*buffer);
  return loss.call == nullptr;
}

void Buffers::forget_call(const Change& call) {
  buffers_.for_each(call.range, [&](Buffer& buffer) {
    if (buffer.loss.caller != call.caller || buffer.loss.call != call.call) return;
    buffer.loss = kUnseenLoss;
    buffer.origin.reset();
  });
}

}  // namespace pinwatch::notifier::gpu
