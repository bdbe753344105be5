#include "trace/internal.h"
#include "trace/trace.h"

#include <sys/mman.h>
#include <sys/utsname.h>

#include <climits>
#include <mutex>

#include "base/containers/arena.h"
#include "base/file_name.h"
#include "base/linux/descriptor.h"
#include "base/lock.h"
#include "base/threads.h"
#include "trace/line.h"

namespace pinwatch::trace::file {
namespace {

// Text that takes no memory from the program's allocator. What does not fit is dropped.
template <size_t Size>
class Text {
 public:
  void append(std::string_view piece) {
    size_ += piece.copy(bytes_.data() + size_, std::min(piece.size(), Size - 1 - size_));
    bytes_[size_] = '\0';
  }

  void clear() { size_ = 0; }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] std::string_view view() const { return {bytes_.data(), size_}; }

 private:
  std::array<char, Size> bytes_{};
  size_t size_ = 0;
};

struct State {
  WakeUp wake_up;
  Lock<LockRank::kLeaf> lock;
  bool failed = false;
  utsname machine{};
  Text<PATH_MAX> path;
};
constinit ForkWiped<State> state;

// A child has its own copy of these.
constinit Ring* ring = nullptr;
constinit Text<kLongestLine>* line = nullptr;  // it lies behind the ring
constinit Text<PATH_MAX> pattern;

void print_error_once(int error) {
  if (std::exchange(state.failed, true)) return;
  Text<256> message;
  message.append("the file that PINWATCH_TRACE names cannot be written, and lacks events: ");
  message.append(std::strerror(-error));
  log(message.view().data());
}

void write_line(const Descriptor& file) {
  if (const int error = write_without_signals(file.get(), line->view())) print_error_once(error);
  line->clear();
}

// Each line is one write at the end, so that processes can share a file. It is opened each time,
// since a program may close any descriptor that we keep.
void drain() {
  const std::lock_guard guard(state.lock);
  if (state.path.view().empty()) return;  // a child that has not started
  const Descriptor file(sys::status(SYS_openat, AT_FDCWD, state.path.view().data(),
                                    O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file.valid()) print_error_once(file.get());
  LineWriter writer(*line);
  for (uint64_t position = ring->tail.load();; ring->tail.store(++position)) {
    const Ring::Slot& slot = ring->slots[position % Ring::kSlots];
    if (slot.written.load() != position + 1) break;  // pairs with the writer's last store
    writer.add_event(
        slot.event.facts, state.machine.nodename, slot.event.stacks,
        [](Stack stack) { return ring->stacks.find(stack); },
        [](Frame frame) {
          return FrameNames{ring->module_of(frame), frame.offset};
        });
    write_line(file);
  }
  if (const uint64_t lost = ring->lost.exchange(0)) {
    writer.add_lost(lost);
    write_line(file);
  }
}

void keep_draining() {
  while (!thread_must_end(Role::kTrace)) {
    drain();
    state.wake_up.wait();
  }
}

}  // namespace

Ring* make_ring(const char* file_name) {
  const long address =
      sys::call(SYS_mmap, nullptr, sizeof(Ring) + sizeof(*line), PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address < 0 || !state.arm_wipe()) return nullptr;
  // The program may change its folder.
  if (std::array<char, PATH_MAX> folder{};
      *file_name != '/' && sys::call(SYS_getcwd, folder.data(), folder.size()) > 0) {
    for (const char& letter : std::string_view(folder.data())) {
      pattern.append(letter == '%' ? "%%" : std::string_view(&letter, 1));
    }
    pattern.append("/");
  }
  pattern.append(file_name);
  ring = pointer_to<Ring>(static_cast<uintptr_t>(address));
  line = reinterpret_cast<Text<kLongestLine>*>(ring + 1);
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
    line->clear();
    uname(&state.machine);
    expand_file_name(pattern.view(), sys::process_id(),
                     [](std::string_view piece) { state.path.append(piece); });
  }
  drain();  // makes the file, or says why not
  start_thread(Role::kTrace, keep_draining, wake);
}

void wake() {
  if (ring != nullptr) state.wake_up.signal();
}

void flush() {
  if (ring != nullptr) drain();
}

}  // namespace pinwatch::trace::file
