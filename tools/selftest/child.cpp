#include "tools/selftest/child.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>

#include "base/linux/descriptor.h"
#include "tools/selftest/json.h"
#include "tools/selftest/memory.h"

namespace pinwatch::selftest {
namespace {

constexpr int kAnswerDescriptor = 3;

// A file, unlike a pipe, needs no reader while the child runs.
Descriptor scratch_file() {
  const Descriptor file(memfd_create("selftest", MFD_CLOEXEC));
  must(file.valid(), "memfd_create");
  return Descriptor(fcntl(file.get(), F_DUPFD_CLOEXEC, kAnswerDescriptor + 1));
}

std::string end_of(const Descriptor& file, size_t most) {
  const auto size = static_cast<size_t>(std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0));
  std::string text(std::min(size, most), '\0');
  const ssize_t got =
      pread(file.get(), text.data(), text.size(), static_cast<off_t>(size - text.size()));
  must(got == std::ssize(text), "reading a child's result");
  return text;
}

std::optional<int> wait_for(pid_t child, sys::Nanos limit) {
  const sys::Nanos deadline = sys::now() + limit;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) != child) {
    if (sys::now() >= deadline) return std::nullopt;
    sys::sleep_for(sys::kMillisecond);
  }
  return status;
}

Result death_of(const std::string& name, int status, std::string output) {
  std::string detail = WIFSIGNALED(status)
                           ? std::string("its process was killed: ") + strsignal(WTERMSIG(status))
                           : "its process gave no result, and ended with status " +
                                 std::to_string(WEXITSTATUS(status));
  std::ranges::replace(output, '\n', ' ');
  if (!output.empty()) detail += "; it printed: " + output;
  return {Verdict::kFailed, detail, name};
}

}  // namespace

std::optional<Result> in_child(const std::string& name, sys::Nanos limit, const Work& work) {
  const Descriptor result = scratch_file();
  const Descriptor output = scratch_file();
  std::fflush(nullptr);
  const sys::Nanos start = sys::now();
  const pid_t child = fork();
  must(child >= 0, "fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output.get(), STDOUT_FILENO);
    dup2(output.get(), STDERR_FILENO);
    dup2(result.get(), kAnswerDescriptor);
    answer(attempt(name, work));
  }
  const std::optional<int> status = wait_for(child, limit);
  if (!status) {
    kill(child, SIGKILL);
    wait_for(child, sys::kSecond);  // one that is stuck in a driver may never end
    return std::nullopt;
  }
  const std::string text = end_of(result, SIZE_MAX);
  Result found =
      *status == 0 && !text.empty() ? decode(text) : death_of(name, *status, end_of(output, 400));
  found.seconds = static_cast<double>(sys::now() - start) / sys::kSecond;
  return found;
}

void answer(const Result& result) {
  _exit(write_without_signals(kAnswerDescriptor, encode(result)) == 0 ? 0 : 1);
}

}  // namespace pinwatch::selftest
