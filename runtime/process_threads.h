// Tells the program's threads from ours, by /proc, so that ours are never in its way.
#pragma once

#include <cstddef>
#include <optional>

namespace pinwatch {

struct ThreadCounts {
  int program = 0;
  int pinwatch = 0;  // of any copy of the library: their names start with "pinwatch-"
  int kernel = 0;    // such as the one that polls an io_uring
  int ended = 0;     // the main thread, after pthread_exit
  int exiters = 0;   // one for each copy that waits for the program's last thread
  int first_exiter = 0;

  // Nothing if /proc cannot be read, or if a thread started or ended meanwhile. Does not allocate.
  static std::optional<ThreadCounts> take();
  // The same, trying for 10 ms.
  static std::optional<ThreadCounts> take_when_steady();
};

// Zero if /proc cannot be read.
size_t count_threads();

inline constexpr const char* kExiterName = "pinwatch-exit";

// A process whose main thread calls pthread_exit ends with its last thread, and ours must not
// count. The first function runs on the main thread, at load and in the child of a fork. The second
// runs before we start threads, and has no effect until the main thread has ended.
void note_main_thread();
void exit_with_the_last_program_thread();

}  // namespace pinwatch
