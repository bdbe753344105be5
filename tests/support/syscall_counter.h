#pragma once

#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "tests/support/memory.h"

namespace pinwatch::test {

// Runs `scenario` in a child, and returns the number of system calls that the child's first thread
// made between its two calls of the function that the scenario is given.
template <class Scenario>
long count_system_calls(Scenario scenario) {
  std::fflush(nullptr);
  const pid_t child = fork();
  must(child >= 0, "fork");
  if (child == 0) {
    must(ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0, "ptrace");
    scenario([self = getpid()] { sys::call(SYS_tgkill, self, self, SIGUSR1); });
    _exit(0);
  }
  long stops = 0;
  int marks = 0;
  int status = 0;
  while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
    const int signal = WSTOPSIG(status);
    if (signal == SIGUSR1) ++marks;
    if (signal == SIGTRAP) ++stops;
    const int passed_on = signal == SIGUSR1 || signal == SIGTRAP ? 0 : signal;
    ptrace(marks == 1 ? PTRACE_SYSCALL : PTRACE_CONT, child, nullptr, passed_on);
  }
  must(status == 0 && marks == 2, "the counted scenario");
  return stops / 2 - 1;  // each stops on entry and on exit, and the second mark is one
}

}  // namespace pinwatch::test
