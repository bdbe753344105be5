// Tests that need a process of their own, or a kernel that refuses something.
#pragma once

#include <gtest/gtest.h>
#include <linux/fs.h>
#include <pinwatch/pinwatch.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "tests/support/memory.h"
#include "tests/support/seccomp.h"

#define SKIP_WITHOUT(features)                                               \
  if ((pinwatch_features() & (features)) != (features)) {                    \
    GTEST_SKIP() << "needs " #features ", which this process does not have"; \
  }

namespace pinwatch::test {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

inline constexpr int kBothSources = PINWATCH_HAS_HOOKS | PINWATCH_HAS_KERNEL;

inline bool other_threads_sleep() {
  return std::ranges::all_of(std::filesystem::directory_iterator("/proc/self/task"),
                             [](const auto& task) {
                               std::string line;
                               std::getline(std::ifstream(task.path() / "stat"), line);
                               return task.path().filename() == std::to_string(sys::thread_id()) ||
                                      line.find(") S ") != std::string::npos;
                             });
}

// A child inherits the locks of a sanitizer's allocator as they are, so the worker must not be
// freeing anything. It also sleeps between two rounds, but for 1 ms only.
inline void let_other_threads_finish() {
  must(eventually([] {
         if (!other_threads_sleep()) return false;
         sys::sleep_for(5 * sys::kMillisecond);
         return other_threads_sleep();
       }),
       "waiting for the other threads");
}

// The child starts with an empty notifier, and reads the environment afresh.
template <class Body>
void in_child(Body body) {
  if (kSanitized) let_other_threads_finish();
  std::fflush(nullptr);
  const pid_t child = fork();
  must(child >= 0, "fork");
  if (child == 0) {
    alarm(120);
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = 0;
  while (waitpid(child, &status, 0) != child) must(errno == EINTR, "waitpid");
  EXPECT_EQ(status, 0) << "the child's wait status";
}

template <class Body>
void with_sources(const char* sources, Body body) {
  in_child([&] {
    setenv("PINWATCH_SOURCES", sources, 1);
    body();
  });
}

// False if the limit cannot be raised that far.
inline bool set_memlock(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  return setrlimit(RLIMIT_MEMLOCK, &limit) == 0;
}

// The kernel does not hold root to that limit, and counts io_uring's pins for each user.
inline void become_a_new_user() {
  const auto id = static_cast<uid_t>(100000 + getpid());
  must(setgid(id) == 0 && setuid(id) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0, "setuid");
}

#define SKIP_WITHOUT_ROOT() \
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to get a user that has locked nothing"

// Gives this process, which must have one thread, an empty folder in place of a real one.
inline bool hide_folder(const char* path) {
  return unshare(CLONE_NEWNS) == 0 &&
         sys::call(SYS_mount, nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         sys::call(SYS_mount, "test", path, "tmpfs", 0, nullptr) == 0;
}

inline bool can_mount() {
  const pid_t child = fork();
  if (child == 0) _exit(hide_folder("/dev") ? 0 : 1);
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

#define SKIP_WITHOUT_MOUNTS() \
  if (!pinwatch::test::can_mount()) GTEST_SKIP() << "cannot make a mount namespace; the guest can"

inline size_t count_entries(const char* folder) {
  const std::filesystem::directory_iterator entries(folder);
  return static_cast<size_t>(std::distance(begin(entries), end(entries)));
}

inline size_t count_mappings() {
  std::ifstream maps("/proc/self/maps");
  return static_cast<size_t>(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'));
}

// How many mappings have a part of the range.
inline size_t count_mappings_in(Range range) {
  std::ifstream maps("/proc/self/maps");
  size_t count = 0;
  for (std::string line; std::getline(maps, line);) {
    size_t dash = 0;
    const uintptr_t start = std::stoull(line, &dash, 16);
    count += range.overlaps({start, std::stoull(line.substr(dash + 1), nullptr, 16)}) ? 1 : 0;
  }
  return count;
}

// A line of /proc/self/status, such as "VmPin:", in bytes.
inline size_t status_bytes(const std::string& name, const char* file = "/proc/self/status") {
  std::ifstream status(file);
  size_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == name && status >> kibibytes) return kibibytes * kKiB;
  }
  throw std::runtime_error("no " + name + " in " + file);
}

}  // namespace pinwatch::test
