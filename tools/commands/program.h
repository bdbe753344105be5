// Starts a program under the preload.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/linux/descriptor.h"
#include "runtime/settings.h"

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

// The preload that belongs to this tool, under a name that LD_PRELOAD can hold while this lives.
class PreloadPath {
 public:
  // It has the other libraries that the settings need, too.
  explicit PreloadPath(const Settings& settings);

  // The value for LD_PRELOAD, with whatever that has already.
  [[nodiscard]] std::string with_the_others() const;

 private:
  Descriptor folder_;
  std::string path_;
};

// `ours`, and after a colon what the variable holds.
std::string in_front_of(const char* variable, const std::string& ours);

}  // namespace pinwatch::tool
