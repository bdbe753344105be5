// Losses that neither a hook nor userfaultfd reports, and the rows of the table of limits in
// docs/guarantees.md that no other cell plays. Only the kernel module can pass the latter.
#include <linux/userfaultfd.h>

#include <csignal>
#include <future>

#include "base/linux/userfaultfd.h"
#include "tests/staleness/scene.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr int kRounds = 300;

char* raw_map(void* address, int flags = 0) {
  const long pages =
      sys::call(SYS_mmap, address, kBufferBytes, kReadWrite, kAnonymous | flags, -1, 0);
  must(pages > 0, "raw mmap");
  return pointer_to<char>(static_cast<uintptr_t>(pages));
}

// The kernel gives each thread the address that another has just unmapped.
void reuse_beside_raw_unmaps(const Scene& scene) {
  const auto work = [&] {
    for (int round = 0; round < kRounds; ++round) {
      char* const buffer = raw_map(nullptr);
      scene.check(buffer);
      raw_munmap(buffer, kBufferBytes);
    }
  };
  const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)};
}

// Whichever comes first, the acquire after both must be right.
void acquire_beside_raw_discards(const Scene& scene) {
  char* const buffer = raw_map(nullptr);
  for (int round = 0; round < kRounds; ++round) {
    std::atomic<bool> ready{false};
    std::jthread discards([&] {
      ready = true;
      spin_for(sys::kMicrosecond * 10 * (round % 30));
      sys::call(SYS_madvise, buffer, kBufferBytes, MADV_DONTNEED);
    });
    if (round % 2 == 0) sys::call(SYS_madvise, buffer, kBufferBytes, MADV_DONTNEED);
    while (!ready) sys::relax();
    for (int acquire = 0; acquire < 1 + round % 3; ++acquire) scene.acquire(buffer);
    discards.join();
    scene.check(buffer);
  }
}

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

// The child outlives the parent's next write.
void raw_clone(const Scene& scene) {
  char* const buffer = raw_map(nullptr);
  scene.use(buffer);
  if (sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) {
    sys::call(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL);
    sys::sleep_for(10 * sys::kSecond);
    _exit(0);
  }
  scene.use_again(buffer);
}

void own_userfaultfd(const Scene& scene) {
  char* const buffer = raw_map(nullptr);
  const int own = sys::status(SYS_userfaultfd, O_CLOEXEC);
  uffdio_api version{.api = UFFD_API, .features = 0, .ioctls = 0};
  if (ioctl(own, UFFDIO_API, &version) != 0 ||
      userfaultfd::add(own, Range::clamped(address_of(buffer), kBufferBytes)) != 0) {
    throw CannotPlay{"no userfaultfd"};
  }
  scene.use(buffer);
  sys::call(SYS_madvise, buffer, kBufferBytes, MADV_DONTNEED);
  scene.use_again(buffer);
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
    const size_t threads = count_entries("/proc/self/task");
    visit.done.set_value();
    must(eventually([&] { return count_entries("/proc/self/task") < threads; }),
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

void add_limit_cells(std::vector<Cell>& cells) {
  cells.insert(cells.end(), {{"reuse_beside_raw_unmaps", reuse_beside_raw_unmaps},
                             {"acquire_beside_raw_discards", acquire_beside_raw_discards},
                             {.name = "raw_clone", .play = raw_clone, .loses_pages = false},
                             {"own_userfaultfd", own_userfaultfd}});
}

}  // namespace pinwatch::test
