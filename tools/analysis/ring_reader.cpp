#include "tools/analysis/inputs.h"

#include <sys/utsname.h>

#include <cstring>
#include <span>

namespace pinwatch::tool {

using trace::Ring;

std::string host_name() {
  utsname machine{};
  uname(&machine);
  return machine.nodename;
}

RingReader::RingReader(Ring& ring, Analysis& analysis)
    : ring_(ring), analysis_(analysis), position_(ring.head), lost_before_(ring.lost) {
  ring.tail = position_;
}

bool RingReader::read_some() {
  int room = 256;
  for (std::optional<Event> event; room > 0 && (event = next()); --room) analysis_.add(*event);
  analysis_.flush();
  return room == 0;
}

void RingReader::finish() {
  end_ = std::min(ring_.head.load(), position_ + Ring::kSlots);
  while (read_some()) {
  }
}

// A process that is killed halfway through an event must not hold up all the others.
bool RingReader::writer_has_died() {
  const auto now = std::chrono::steady_clock::now();
  if (!stalled_since_) stalled_since_ = now;
  return end_ || now - *stalled_since_ > std::chrono::seconds(2);
}

std::optional<Event> RingReader::next() {
  static const std::string host = host_name();
  while (position_ < end_.value_or(ring_.head.load())) {
    const Ring::Slot& slot = ring_.slots[position_ % Ring::kSlots];
    // Pairs with the writer's last store.
    const bool written = slot.written.load(std::memory_order_acquire) == position_ + 1;
    if (!written && !writer_has_died()) break;
    const trace::Event raw = slot.event;
    stalled_since_.reset();
    ring_.tail.store(++position_, std::memory_order_release);  // pairs with the writer's first load
    if (!written || static_cast<size_t>(raw.type) >= trace::kTypes.size()) {
      ++ring_.lost;
      continue;
    }
    return Event{.type = raw.type,
                 .time = std::max<int64_t>(raw.time, 0),
                 .host = host,
                 .rank = raw.rank,
                 .process = raw.process,
                 .thread = raw.origin.thread,
                 .cause = std::string(trace::name_of_bit(raw.cause, trace::kCauses)),
                 .source = std::string(trace::name_of_bit(raw.source, trace::kSources)),
                 .range = raw.range,
                 .stack = resolve(raw.origin.stack),
                 .registration = raw.registration,
                 .cost = raw.cost,
                 .registered_at = resolve(raw.registered_at),
                 .lost_at = resolve(raw.lost_at)};
  }
  return std::nullopt;
}

Stack RingReader::resolve(const trace::Stack& stack) {
  Stack frames;
  for (const trace::Frame frame :
       std::span(stack.frames).first(std::min<size_t>(stack.depth, stack.frames.size()))) {
    std::string path;
    if (frame.module != 0 && frame.module <= ring_.modules.size()) {
      const Ring::Module& module = ring_.modules[frame.module - 1U];
      if (module.written.load(std::memory_order_acquire)) {  // pairs with the store in intern()
        path.assign(module.path.data(), strnlen(module.path.data(), module.path.size()));
      }
    }
    const Stack& file_backed = symbolizer_.describe(path, frame.offset);
    frames.insert(frames.end(), file_backed.begin(), file_backed.end());
  }
  return frames;
}

}  // namespace pinwatch::tool
