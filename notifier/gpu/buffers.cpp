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
  for (Range rest = range; Run* buffer = runs_.first(rest);) {
    rest = rest.after(buffer->key);
    if (registry.watches().find(buffer->key, is_on_gpu) == nullptr) remove(buffer->key);
  }
}

void Buffers::restart(Watch& watch, uint64_t only_identity) {
  watch.state_.store(Watch::kUnpublished | Watch::kChecksIdentity);
  watch.outlived_a_buffer_ = false;
  watch.gpu_identity_ = only_identity;
}

int Buffers::add(const GpuBuffer& found) {
  if (runs_.first(found.range) == nullptr) insert(found.range, {found, kUnseenLoss});
  const Run* const known = runs_.first(found.range);
  if (known == nullptr) return -ENOMEM;
  return known->value.identity == found.identity && known->key == found.range ? 0 : -EAGAIN;
}

// Whichever thread finds that a buffer has gone reports the call that is recorded here.
void Buffers::expect(const Change& call) {
  const bool names_buffers = call.range != Range::everything();
  runs_.for_each(call.range, [&](Run& buffer) {
    const bool was_named =
        buffer.value.loss.call != nullptr && buffer.value.loss.range != Range::everything();
    if (was_named && !names_buffers) return;
    buffer.value.loss = call;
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

std::optional<GpuBuffer> Buffers::first_in(Range range) const {
  const Run* run = runs_.first(range);
  return run != nullptr ? std::optional<GpuBuffer>(run->value) : std::nullopt;
}

bool Buffers::note_gone(const GpuBuffer& gone) {
  Run* const buffer = runs_.first(gone.range);
  if (buffer == nullptr || buffer->value.identity != gone.identity) return false;
  Change loss = buffer->value.loss;
  loss.range = buffer->key;
  notify(loss);
  registry.watches().for_each(loss.range,
                              [&](Watch& watch) { watch.outlived_a_buffer_ |= !loss.certain; });
  remove(buffer->key);
  return loss.call == nullptr;
}

void Buffers::forget_call(const Change& call) {
  runs_.for_each(call.range, [&](Run& buffer) {
    if (buffer.value.loss.caller != call.caller || buffer.value.loss.call != call.call) return;
    buffer.value.loss = kUnseenLoss;
  });
}

}  // namespace pinwatch::notifier::gpu
