#include "tools/commands/program.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "tools/failure.h"

namespace pinwatch::tool {

Program::Program(std::vector<std::string> command, const Variables& variables) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  sigemptyset(&handled_);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM}) {
    sigaddset(&handled_, signal);
  }
  sigset_t blocked = handled_;
  sigaddset(&blocked, SIGPIPE);  // a closed stderr must not end the wait
  sigset_t inherited_mask;
  sigprocmask(SIG_BLOCK, &blocked, &inherited_mask);
  const sighandler_t inherited_on_child = std::signal(SIGCHLD, SIG_DFL);

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Failure(kToolFailed, "cannot make a pipe", errno);
  const Descriptor reading(ends[0]);
  {
    const Descriptor writing(ends[1]);
    id_ = fork();
    if (id_ < 0) throw Failure(kToolFailed, "cannot start a process", errno);
    if (id_ == 0) {
      std::signal(SIGCHLD, inherited_on_child);
      sigprocmask(SIG_SETMASK, &inherited_mask, nullptr);
      for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
      execvp(arguments[0], arguments.data());
      const int error = errno;
      sys::call(SYS_write, writing.get(), &error, sizeof(error));
      _exit(kNotFound);
    }
  }
  int error = 0;
  if (read(reading.get(), &error, sizeof(error)) == sizeof(error)) {
    waitpid(id_, nullptr, 0);
    throw Failure(error == ENOENT ? kNotFound : kCannotRun, "cannot run " + command[0], error);
  }
}

std::optional<int> Program::wait_for(std::chrono::milliseconds time) {
  const timespec timeout = sys::to_timespec(std::chrono::nanoseconds(time).count());
  siginfo_t signal{};
  // What the terminal sends, it sends to the program as well.
  if (sigtimedwait(&handled_, &signal, &timeout) > 0 && signal.si_signo != SIGCHLD &&
      signal.si_code != SI_KERNEL && signal.si_pid != id_) {
    kill(id_, signal.si_signo);
  }
  int status = 0;
  return waitpid(id_, &status, WNOHANG) == id_ ? std::optional(status) : std::nullopt;
}

int Program::imitate(int wait_status) {
  if (WIFEXITED(wait_status)) return WEXITSTATUS(wait_status);
  const int signal = WTERMSIG(wait_status);
  const rlimit no_core{};  // ours would overwrite the program's
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(signal, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(signal);
  return 128 + signal;
}

namespace fs = std::filesystem;

// An installed tree may have been moved, and the build tree keeps its tool in bin.
PreloadPath::PreloadPath(const Settings& settings) {
  constexpr const char* kPreload = "libpinwatch-preload.so";
  fs::path folder =
      (fs::read_symlink("/proc/self/exe").parent_path() / PINWATCH_BIN_TO_LIB).lexically_normal();
  if (!fs::exists(folder / kPreload)) {
    throw Failure(kToolFailed, "cannot find " + (folder / kPreload).string());
  }
  // The loader splits LD_PRELOAD at spaces and colons and expands $, with no way to quote them.
  folder_ = Descriptor::open(folder.c_str(), O_PATH);
  if (folder.string().find_first_of(" :$") != std::string::npos) {
    folder = fmt::format("/proc/{}/fd/{}", getpid(), folder_.get());
  }
  const auto put_in_front = [&](const char* library) {
    path_ = (folder / library).string() + ':' + path_;
  };
  path_ = folder / kPreload;
  put_in_front("libpinwatch-children.so");
  if (settings.ummunotify) put_in_front("libpinwatch-ummunotify.so");
  if (settings.sanitize) {
    put_in_front("libpinwatch-ucp.so");
    put_in_front("libpinwatch-sanitizer.so");
  }
}

std::string PreloadPath::with_the_others() const { return in_front_of("LD_PRELOAD", path_); }

std::string in_front_of(const char* variable, const std::string& ours) {
  const char* theirs = std::getenv(variable);
  return theirs != nullptr && *theirs != '\0' ? ours + ':' + theirs : ours;
}

}  // namespace pinwatch::tool
