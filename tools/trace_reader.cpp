#include "tools/trace_reader.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <span>

#include "tools/failure.h"

namespace pinwatch::tool {

using trace::Ring;

std::string path_of(const Descriptor& descriptor) {
  return fmt::format("/proc/{}/fd/{}", getpid(), descriptor.get());
}

TraceReader::TraceReader(bool all_releases)
    : file_(memfd_create("pinwatch-trace", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  void* memory = MAP_FAILED;
  if (file_.valid() && fchmod(file_.get(), 0600) == 0 &&
      ftruncate(file_.get(), sizeof(Ring)) == 0 &&
      fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    memory = mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  }
  if (memory == MAP_FAILED) {
    throw Failure(kToolFailed, "cannot make shared memory for the trace", errno);
  }
  ring_ = static_cast<Ring*>(memory);
  ring_->magic = Ring::kMagic;
  ring_->all_releases = all_releases;
}

TraceReader::~TraceReader() { munmap(ring_, sizeof(Ring)); }

void TraceReader::finish() { end_ = std::min(ring_->head.load(), position_ + Ring::kSlots); }

// A process that is killed halfway through an event must not hold up all the others.
bool TraceReader::writer_has_died() {
  const auto now = std::chrono::steady_clock::now();
  if (!stalled_since_) stalled_since_ = now;
  return end_ || now - *stalled_since_ > std::chrono::seconds(2);
}

std::optional<Event> TraceReader::next() {
  while (position_ < end_.value_or(ring_->head.load())) {
    const Ring::Slot& slot = ring_->slots[position_ % Ring::kSlots];
    // Pairs with the writer's last store.
    const bool written = slot.written.load(std::memory_order_acquire) == position_ + 1;
    if (!written && !writer_has_died()) break;
    const trace::Event raw = slot.event;
    stalled_since_.reset();
    ring_->tail.store(++position_,
                      std::memory_order_release);  // pairs with the writer's first load
    if (!written) {
      ++ring_->lost;
      continue;
    }
    return Event{
        .time = raw.time,
        .process = raw.process,
        .thread = raw.origin.thread,
        .cause = trace::name_of_bit(raw.cause, trace::kCauses),
        .source = trace::name_of_bit(raw.source, trace::kSources),
        .range = raw.range,
        .stack = resolve(raw.origin.stack),
        .registration = raw.is_invalidation ? std::optional(raw.registration) : std::nullopt,
        .registered_at = resolve(raw.registered_at)};
  }
  return std::nullopt;
}

std::vector<Frame> TraceReader::resolve(const trace::Stack& stack) {
  std::vector<Frame> frames;
  for (const trace::Frame frame :
       std::span(stack.frames).first(std::min<size_t>(stack.depth, stack.frames.size()))) {
    std::string path;
    if (frame.module != 0 && frame.module <= ring_->modules.size()) {
      const Ring::Module& module = ring_->modules[frame.module - 1U];
      if (module.written.load(std::memory_order_acquire)) {  // pairs with the store in intern()
        path.assign(module.path.data(), strnlen(module.path.data(), module.path.size()));
      }
    }
    const std::vector<Frame>& named = symbolizer_.describe(path, frame.offset);
    frames.insert(frames.end(), named.begin(), named.end());
  }
  return frames;
}

}  // namespace pinwatch::tool
