#include "runtime/process_threads.h"

#include <dirent.h>
#include <pthread.h>

#include <array>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <string_view>

#include "base/descriptor.h"
#include "base/sys.h"
#include "base/threads.h"

namespace pinwatch {
namespace {

// A stat file of /proc, with the field numbers of proc(5).
class Stat {
 public:
  Stat(int folder, const char* thread) {
    const Descriptor own(sys::status(SYS_openat, folder, thread, O_PATH | O_CLOEXEC));
    const Descriptor file(sys::status(SYS_openat, own.get(), "stat", O_RDONLY | O_CLOEXEC));
    sys::call(SYS_read, file.get(), buffer_.data(), buffer_.size() - 1);
  }

  [[nodiscard]] bool valid() const { return text().find(')') != std::string_view::npos; }
  [[nodiscard]] int id() const { return to_number<int>(text()); }
  [[nodiscard]] std::string_view name() const {
    return {buffer_.data() + text().find('(') + 1, buffer_.data() + text().rfind(')')};
  }
  [[nodiscard]] bool has_ended() const { return field(3).starts_with('Z'); }
  [[nodiscard]] bool is_the_kernels() const {
    constexpr unsigned kIoWorker = 0x10;
    constexpr unsigned kUserWorker = 0x4000;
    const auto flags = to_number<unsigned>(field(9));
    // Before Linux 6.4 the second bit had another meaning, so the name of a vhost worker decides.
    return (flags & kIoWorker) != 0 || ((flags & kUserWorker) != 0 && name().starts_with("vhost-"));
  }
  [[nodiscard]] int threads() const { return to_number<int>(field(20)); }

 private:
  template <class Number>
  static Number to_number(std::string_view digits) {
    Number number = 0;
    std::from_chars(digits.begin(), digits.end(), number);
    return number;
  }

  [[nodiscard]] std::string_view text() const { return buffer_.data(); }

  // The name is the second field, and ends with the last bracket.
  [[nodiscard]] std::string_view field(int number) const {
    std::string_view rest = text();
    rest.remove_prefix(rest.rfind(')') + 1);
    for (int skipped = 3; skipped <= number; ++skipped) rest.remove_prefix(rest.find(' ') + 1);
    return rest;
  }

  std::array<char, 512> buffer_{};
};

void count(const Stat& thread, ThreadCounts& counts) {
  if (thread.has_ended()) {
    ++counts.ended;
  } else if (thread.is_the_kernels()) {
    ++counts.kernel;
  } else if (!thread.name().starts_with("pinwatch-") || thread.id() == sys::process_id()) {
    ++counts.program;
  } else {
    ++counts.pinwatch;
    if (thread.name() == kExiterName && counts.exiters++ == 0) counts.first_exiter = thread.id();
  }
}

enum Fact : unsigned { kMainHasEnded = 1, kWeHaveThreads = 2, kBoth = 3 };
constinit std::atomic<unsigned> facts{0};  // learn() pairs with itself
constinit sigset_t main_threads_mask{};    // published by kMainHasEnded

// A thread that a backend starts from one of ours inherits its name, so the names must agree with
// our own count. Beside a second copy of the library only the names can tell, and one copy exits.
bool only_ours_are_left() {
  const std::optional<ThreadCounts> threads = ThreadCounts::take();
  return threads && threads->program == 0 && threads->first_exiter == sys::thread_id() &&
         (threads->exiters > 1 || threads->pinwatch == background_threads.load());
}

void exit_after_the_last() {
  while (!only_ours_are_left()) sys::sleep_for(20 * sys::kMillisecond);
  // As on a thread of the program's, an exit handler may raise a signal or write to a broken pipe.
  pthread_sigmask(SIG_SETMASK, &main_threads_mask, nullptr);
  std::exit(0);
}

void learn(Fact fact) {
  if (facts.fetch_or(fact) == (kBoth & ~fact)) {
    start_background_thread(kExiterName, exit_after_the_last);
  }
}

void note_end_of_main_thread(void* /*value*/) {
  pthread_sigmask(SIG_BLOCK, nullptr, &main_threads_mask);
  learn(kMainHasEnded);
}

}  // namespace

std::optional<ThreadCounts> ThreadCounts::take() {
  const Descriptor folder = Descriptor::open("/proc/self/task", O_RDONLY | O_DIRECTORY);
  ThreadCounts counts;
  alignas(dirent64) std::array<char, 2048> entries{};
  while (const long bytes = sys::call(SYS_getdents64, folder.get(), &entries, entries.size())) {
    if (bytes < 0) return std::nullopt;
    for (const char* next = entries.data(); next < entries.data() + bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(next);
      next += entry->d_reclen;
      if (entry->d_name[0] == '.') continue;
      const Stat thread(folder.get(), entry->d_name);
      if (!thread.valid()) return std::nullopt;
      count(thread, counts);
    }
  }
  const int listed = counts.program + counts.pinwatch + counts.kernel + counts.ended;
  return listed == Stat(AT_FDCWD, "/proc/self").threads() ? std::optional(counts) : std::nullopt;
}

void note_main_thread() {
  static constinit pthread_key_t key = 0;
  static constinit bool has_key = false;
  facts.store(0);
  forget_background_threads();
  has_key = has_key || pthread_key_create(&key, note_end_of_main_thread) == 0;
  if (has_key && sys::thread_id() == sys::process_id()) pthread_setspecific(key, &key);
}

void exit_with_the_last_program_thread() { learn(kWeHaveThreads); }

}  // namespace pinwatch
