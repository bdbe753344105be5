#include "runtime/process_threads.h"

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/stat.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "base/linux/descriptor.h"
#include "base/linux/proc_stat.h"
#include "base/linux/sys.h"
#include "base/scoped.h"
#include "base/threads.h"

namespace pinwatch {
namespace {

void count(const ProcStat& thread, ThreadCounts& counts) {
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

// For a process that has no /proc, as after chroot. From glibc 2.34 it can read glibc's own count
// of threads. With an older glibc it keeps its stat file open.
constinit const std::atomic<int>* glibc_threads = nullptr;
constinit KeptDescriptor own_stat;

[[gnu::constructor(101)]] void load() {
  const SavedErrno saved;
  glibc_threads = static_cast<std::atomic<int>*>(dlsym(RTLD_DEFAULT, "__nptl_nthreads"));
  if (glibc_threads == nullptr) dlerror();
}

// After the main thread has ended, which the kernel still counts. Zero if it is not known.
int threads_without_proc() {
  if (glibc_threads != nullptr) return glibc_threads->load();
  return own_stat.still_ours() ? ProcStat(own_stat.get()).threads() - 1 : 0;
}

// A thread that a backend starts from one of ours inherits its name, so the names must agree with
// our own count. Beside a second copy of the library only the names can tell, and one copy exits.
bool only_ours_are_left() {
  const std::optional<ThreadCounts> threads = ThreadCounts::take();
  if (!threads) {
    // Count twice, since one of ours that starts in between could hide one of the program's.
    const int all = threads_without_proc();
    return all == background_threads.load() && all == threads_without_proc();
  }
  return threads->program == 0 && threads->first_exiter == sys::thread_id() &&
         (threads->exiters > 1 || threads->pinwatch == background_threads.load());
}

void exit_after_the_last(void* /*unused*/) {
  while (!only_ours_are_left()) sys::sleep_for(20 * sys::kMillisecond);
  // As on a thread of the program's, an exit handler may raise a signal or write to a broken pipe.
  pthread_sigmask(SIG_SETMASK, &main_threads_mask, nullptr);
  std::exit(0);
}

void learn(Fact fact) {
  if (facts.fetch_or(fact) == (kBoth & ~fact)) {
    start_background_thread(kExiterName, exit_after_the_last, nullptr);
  }
}

void note_end_of_main_thread(void* /*value*/) {
  pthread_sigmask(SIG_BLOCK, nullptr, &main_threads_mask);
  learn(kMainHasEnded);
}

}  // namespace

// The folder has a link for each thread, and the two of any folder.
size_t count_threads() {
  struct stat folder {};
  return sys::call(SYS_newfstatat, AT_FDCWD, "/proc/self/task", &folder, 0) == 0
             ? folder.st_nlink - 2
             : 0;
}

std::optional<ThreadCounts> ThreadCounts::take() {
  ThreadCounts counts;
  const Descriptor folder = Descriptor::open("/proc/self/task", O_RDONLY | O_DIRECTORY);
  alignas(dirent64) std::array<char, 2048> entries{};
  while (const long bytes = sys::call(SYS_getdents64, folder.get(), &entries, entries.size())) {
    if (bytes < 0) return std::nullopt;
    for (const char* next = entries.data(); next < entries.data() + bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(next);
      next += entry->d_reclen;
      if (entry->d_name[0] == '.') continue;
      const ProcStat thread(folder.get(), entry->d_name);
      if (!thread.valid()) return std::nullopt;
      count(thread, counts);
    }
  }
  const int listed = counts.program + counts.pinwatch + counts.kernel + counts.ended;
  return listed == ProcStat(AT_FDCWD, "/proc/self").threads() ? std::optional(counts)
                                                              : std::nullopt;
}

std::optional<ThreadCounts> ThreadCounts::take_when_steady() {
  std::optional<ThreadCounts> counts;
  sys::poll_until(10 * sys::kMillisecond, [&] { return (counts = take()).has_value(); });
  return counts;
}

void note_main_thread() {
  static constinit pthread_key_t key = 0;
  static constinit bool has_key = false;
  facts.store(0);
  own_stat.close_if_ours();  // it is the parent's
  background_threads.store(0);
  has_key = has_key || pthread_key_create(&key, note_end_of_main_thread) == 0;
  if (has_key && sys::thread_id() == sys::process_id()) pthread_setspecific(key, &key);
}

void exit_with_the_last_program_thread() {
  own_stat.close_if_ours();
  if (glibc_threads == nullptr) own_stat.keep(Descriptor::open("/proc/self/stat", O_RDONLY));
  learn(kWeHaveThreads);
}

}  // namespace pinwatch
