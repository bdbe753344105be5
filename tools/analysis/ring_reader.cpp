#include "tools/analysis/inputs.h"

#include <sys/utsname.h>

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
    if (!written || static_cast<size_t>(raw.facts.type) >= trace::kTypes.size()) {
      ++ring_.lost;
      continue;
    }
    const int process = raw.facts.process;
    Event event{raw.facts,
                host,
                {resolve(raw.stacks.own, process), resolve(raw.stacks.registered_at, process),
                 resolve(raw.stacks.released_at, process)}};
    event.time = std::max<int64_t>(event.time, 0);
    return event;
  }
  return std::nullopt;
}

Stack RingReader::resolve(trace::Stack stack, int process) {
  const uint64_t number =
      uint64_t{static_cast<uint32_t>(process)} << 32 | static_cast<uint32_t>(stack);
  return stacks_.get(number, [&] { return symbolizer_.name(ring_, stack, process); });
}

}  // namespace pinwatch::tool
