// Tests that need a process of their own, or a kernel that refuses something.
#pragma once

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pinwatch/pinwatch.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "tests/support/memory.h"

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
                               return task.path().filename() == std::to_string(gettid()) ||
                                      line.find(") S ") != std::string::npos;
                             });
}

// A child inherits the locks of a sanitizer's allocator as they are, so the janitor must not be
// freeing anything. It also sleeps between two chores, but for 1 ms only.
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

inline void install_filter(std::vector<sock_filter> program, unsigned flags) {
  const sock_fprog filter{static_cast<unsigned short>(program.size()), program.data()};
  must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           sys::call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter) == 0,
       "seccomp");
}

// For every thread, from now on.
inline void refuse(uint32_t number, uint32_t error = EPERM) {
  install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
                 SECCOMP_FILTER_FLAG_TSYNC);
}

// The same, if the low half of one argument has this value.
inline void refuse_with(uint32_t number, uint32_t argument, uint32_t value,
                        uint32_t error = EPERM) {
  install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
                  BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
                           static_cast<uint32_t>(offsetof(seccomp_data, args)) + 8 * argument),
                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
                 SECCOMP_FILTER_FLAG_TSYNC);
}

inline size_t count_entries(const char* folder) {
  const std::filesystem::directory_iterator entries(folder);
  return static_cast<size_t>(std::distance(begin(entries), end(entries)));
}

inline size_t count_mappings() {
  std::ifstream maps("/proc/self/maps");
  return static_cast<size_t>(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'));
}

// A line of /proc/self/status, such as "VmPin:", in bytes.
inline size_t status_bytes(const std::string& name) {
  std::ifstream status("/proc/self/status");
  size_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == name && status >> kibibytes) return kibibytes * kKiB;
  }
  throw std::runtime_error("no " + name + " in /proc/self/status");
}

}  // namespace pinwatch::test
