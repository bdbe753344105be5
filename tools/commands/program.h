#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace pinwatch::tool {

// The traced program. It has our streams, our signal dispositions and the signals sent to us.
class Program {
 public:
  using Variables = std::vector<std::pair<std::string, std::string>>;

  Program(std::vector<std::string> command, const Variables& variables);

  // Its wait status, once it has ended. It may return nothing before the time is up.
  std::optional<int> wait_for(std::chrono::milliseconds time);

  // Returns the status to exit with, or dies of the signal that the program died of.
  static int imitate(int wait_status);

 private:
  pid_t id_ = -1;
  sigset_t handled_{};
};

}  // namespace pinwatch::tool
