#include "trace/internal.h"

#include <sys/mman.h>
#include <sys/utsname.h>

#include <climits>
#include <mutex>
#include <span>

#include "base/arena.h"
#include "base/descriptor.h"
#include "base/file_name.h"
#include "base/lock.h"
#include "base/threads.h"
#include "base/utf8.h"
#include "trace/trace.h"

namespace pinwatch::trace::file {
namespace {

// Text that takes no memory from the program's allocator. What does not fit is dropped.
template <size_t Size>
class Text {
 public:
  Text& operator<<(std::string_view piece) {
    size_ += piece.copy(bytes_.data() + size_, std::min(piece.size(), Size - 1 - size_));
    bytes_[size_] = '\0';
    return *this;
  }

  template <class Number>
  Text& number(Number value, int base = 10) {
    std::array<char, 24> digits{};
    return *this << std::string_view(digits.data(),
                                     std::to_chars(digits.begin(), digits.end(), value, base).ptr);
  }

  void clear() { size_ = 0; }
  [[nodiscard]] std::string_view view() const { return {bytes_.data(), size_}; }

 private:
  std::array<char, Size> bytes_{};
  size_t size_ = 0;
};

// Three stacks of paths in which every byte is escaped.
using Line = Text<3 * Stack().frames.size() * (6 * sizeof(Ring::Module::path) + 64) + 1024>;

struct State {
  WakeUp wake_up;
  Lock<LockRank::kLeaf> lock;
  bool failed = false;
  utsname machine{};
  Text<PATH_MAX> path;
  Line line;
};
constinit ForkWiped<State> state;

// A child has its own copy of these.
constinit Ring* ring = nullptr;
constinit Text<PATH_MAX> pattern;

void add_string(Line& line, std::string_view text) {
  line << "\"";
  for (size_t length = 0; !text.empty(); text.remove_prefix(std::max<size_t>(length, 1))) {
    length = first_character(text).length;
    const auto first = static_cast<unsigned char>(text[0]);
    if (length == 0) {
      line << "\\ufffd";
    } else if (first < 0x20 || first == '"' || first == '\\') {
      (line << (first < 0x10 ? "\\u000" : "\\u00")).number(first, 16);
    } else {
      line << std::string_view(text.data(), length);
    }
  }
  line << "\"";
}

void add_stack(Line& line, std::string_view name, const Stack& stack) {
  line << ",\"" << name << "\":[";
  for (const Frame& frame : std::span(stack.frames).first(stack.depth)) {
    line << (&frame != stack.frames.data() ? "," : "") << R"({"module":)";
    const Ring::Module* module = frame.module != 0 ? &ring->modules[frame.module - 1U] : nullptr;
    add_string(line, module != nullptr && module->written.load() ? module->path.data() : "");
    (line << R"(,"offset":"0x)").number(uint64_t{frame.offset}, 16) << "\"}";
  }
  line << "]";
}

void add_place(Line& line, Range range, const Stack& stack) {
  (line << R"(,"start":"0x)").number(range.start, 16);
  (line << R"(","end":"0x)").number(range.end, 16) << "\"";
  add_stack(line, "stack", stack);
}

template <class Value>
void add_field(Line& line, std::string_view name, Value value) {
  line << ",\"" << name << "\":";
  if constexpr (std::is_same_v<Value, bool>) {
    line << (value ? "true" : "false");
  } else if constexpr (std::is_integral_v<Value>) {
    line.number(value);
  } else {
    add_string(line, value);
  }
}

void begin(Line& line, std::string_view type) {
  line.clear();
  (line << R"({"type":")" << type << R"(","version":)").number(kFileVersion);
}

void add_registration(Line& line, const Event& event) {
  const Registration& hit = event.registration;
  add_field(line, "lkey", hit.lkey);
  add_field(line, "rkey", hit.rkey);
  line << R"(,"registration":{"kind":")" << name_of(hit.kind) << "\"";
  add_field(line, "lkey", hit.lkey);
  add_field(line, "rkey", hit.rkey);
  add_field(line, "in_use", hit.in_use);
  add_field(line, "revoked", hit.revoked);
  add_place(line, hit.range, event.registered_at);
  line << "}";
}

void format(Line& line, const Event& event) {
  begin(line, kTypes[static_cast<size_t>(event.type)]);
  add_field(line, "time_ns", event.time);
  add_field(line, "host", state.machine.nodename);
  if (event.rank >= 0) add_field(line, "rank", event.rank);
  add_field(line, "pid", event.process);
  add_field(line, "tid", event.origin.thread);
  if (has_cause(event.type)) {
    add_field(line, "cause", name_of_bit(event.cause, kCauses));
    add_field(line, "source", name_of_bit(event.source, kSources));
  } else {
    add_field(line, "pins", event.cost.pins);
  }
  add_place(line, event.range, event.origin.stack);
  if (event.type != Type::kMemoryChange) add_registration(line, event);
  if (event.type == Type::kStaleKey) add_stack(line, "release_stack", event.lost_at);
  if (event.type == Type::kRegistration) {
    add_field(line, "inner", event.cost.inner);
    add_field(line, "duration_ns", event.cost.nanoseconds);
    add_field(line, "memlock", event.cost.memlock);
  }
  line << "}\n";
}

void print_error_once() {
  if (std::exchange(state.failed, true)) return;
  sys::print_error("the file that PINWATCH_TRACE names cannot be written");
}

// Each line is one write at the end, so that processes can share a file. It is opened each time,
// since a program may close any descriptor that we keep.
void drain() {
  const std::lock_guard guard(state.lock);
  if (state.path.view().empty()) return;  // a child that has not started
  const Descriptor file(sys::status(SYS_openat, AT_FDCWD, state.path.view().data(),
                                    O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  const auto write_line = [&] {
    const std::string_view text = state.line.view();
    if (sys::call(SYS_write, file.get(), text.data(), text.size()) != sys::word(text.size())) {
      print_error_once();
    }
  };
  if (!file.valid()) print_error_once();
  for (uint64_t position = ring->tail.load();; ring->tail.store(++position)) {
    const Ring::Slot& slot = ring->slots[position % Ring::kSlots];
    if (slot.written.load() != position + 1) break;  // pairs with the writer's last store
    format(state.line, slot.event);
    write_line();
  }
  if (const uint64_t lost = ring->lost.exchange(0)) {
    begin(state.line, "lost");
    (state.line << R"(,"count":)").number(lost) << "}\n";
    write_line();
  }
}

void keep_draining() {
  while (!background_threads_must_end()) {
    state.wake_up.wait();
    drain();
  }
}

}  // namespace

Ring* make_ring(const char* file_name) {
  const long address = sys::call(SYS_mmap, nullptr, sizeof(Ring), PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address < 0 || !state.arm_wipe()) return nullptr;
  // The program may change its folder.
  if (std::array<char, PATH_MAX> folder{};
      *file_name != '/' && sys::call(SYS_getcwd, folder.data(), folder.size()) > 0) {
    for (const char& letter : std::string_view(folder.data())) {
      pattern << (letter == '%' ? "%%" : std::string_view(&letter, 1));
    }
    pattern << "/";
  }
  pattern << file_name;
  ring = pointer_to<Ring>(static_cast<uintptr_t>(address));
  ring->listens_until.store(sys::kNever);
  ring->listening.store(true);
  return ring;
}

void start() {
  if (ring == nullptr) return;
  {
    const std::lock_guard guard(state.lock);
    // In a child, what is there is the parent's to write.
    ring->tail.store(ring->head.load());
    ring->lost.store(0);
    uname(&state.machine);
    expand_file_name(pattern.view(), sys::process_id(),
                     [](std::string_view piece) { state.path << piece; });
  }
  drain();  // makes the file, or says why not
  start_background_thread("pinwatch-trace", keep_draining, wake);
}

void wake() {
  if (ring != nullptr) state.wake_up.signal();
}

}  // namespace pinwatch::trace::file

void pinwatch::trace::flush() {
  if (file::ring != nullptr) file::drain();
}
