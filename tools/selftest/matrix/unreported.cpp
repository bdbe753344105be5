// Losses that neither a hook nor userfaultfd reports.
#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <future>

#include "tools/selftest/matrix/scene.h"

namespace pinwatch::selftest {
namespace {

Cell on_a_file(const char* name, int flags, void (*lose)(int file)) {
  return {.name = name,
          .play =
              [=](const Scene& scene) {
                const int file = memfd_create("cell", 0);
                must(ftruncate(file, kBufferBytes) == 0, "ftruncate");
                char* const buffer = map(nullptr, kBufferBytes, flags, file);
                scene.use(buffer);
                lose(file);
                must(sys::call(SYS_ftruncate, file, kBufferBytes) == 0, "ftruncate");
                scene.use_again(buffer);
              },
          .others_can_discard = true,
          .breaks_the_flags_promise = true};
}

void open_to_truncate(int file) {
  must(open(("/proc/self/fd/" + std::to_string(file)).c_str(), O_RDWR | O_TRUNC) >= 0, "open");
}

// The child runs no fork handler, which would deregister the idle private regions.
template <class... Arguments>
void call_in_child(long number, Arguments... arguments) {
  const long child = sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0);
  if (child == 0) _exit(sys::call(number, arguments...) == 0 ? 0 : 1);
  int status = 0;
  must(waitpid(static_cast<pid_t>(child), &status, 0) == child && status == 0, "the child's call");
}

void truncate_in_child(int file) { call_in_child(SYS_ftruncate, file, 0); }

void punch_in_child(int file) {
  call_in_child(SYS_fallocate, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kPage);
}

void remove_in_child(const Scene& scene) {
  char* const buffer = map(nullptr, kBufferBytes, MAP_SHARED | MAP_ANONYMOUS);
  scene.use(buffer);
  call_in_child(SYS_madvise, buffer, kBufferBytes, MADV_REMOVE);
  scene.use_again(buffer);
}

size_t count_threads() {
  const std::filesystem::directory_iterator threads("/proc/self/task");
  return static_cast<size_t>(std::distance(begin(threads), end(threads)));
}

// glibc starts each of these threads with no hook, and discards its stack when it ends.
void timer_thread_ends(const Scene& scene) {
  struct Visit {
    std::promise<char*> buffer;
    std::promise<void> done;
  };
  for (const auto* use : {&scene.use, &scene.use_again}) {
    Visit visit;
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD;
    event.sigev_value.sival_ptr = &visit;
    event.sigev_notify_function = [](sigval value) {
      std::array<char, 3 * kBufferBytes> local{};
      auto& own = *static_cast<Visit*>(value.sival_ptr);
      const std::future<void> done = own.done.get_future();
      own.buffer.set_value(local.data());
      done.wait();
    };
    timer_t timer{};
    const itimerspec at_once{{}, {0, 1}};
    must(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 &&
             timer_settime(timer, 0, &at_once, nullptr) == 0,
         "a timer");
    (*use)(visit.buffer.get_future().get());
    const size_t threads = count_threads();
    visit.done.set_value();
    must(sys::poll_until(30 * sys::kSecond, [&] { return count_threads() < threads; }),
         "the thread's end");
  }
}

}  // namespace

void add_unreported_cells(std::vector<Cell>& cells) {
  cells.insert(cells.end(),
               {on_a_file("open_with_o_trunc/shared", MAP_SHARED, open_to_truncate),
                on_a_file("open_with_o_trunc/private", MAP_PRIVATE, open_to_truncate),
                on_a_file("another_process_truncates/shared", MAP_SHARED, truncate_in_child),
                on_a_file("another_process_truncates/private", MAP_PRIVATE, truncate_in_child),
                on_a_file("another_process_punches", MAP_SHARED, punch_in_child),
                {.name = "another_process_removes",
                 .play = remove_in_child,
                 .others_can_discard = true,
                 .breaks_the_flags_promise = true},
                {"timer_thread_ends", timer_thread_ends}});
}

}  // namespace pinwatch::selftest
