#pragma once

#include <cstring>
#include <stdexcept>
#include <string>

namespace pinwatch::tool {

// The statuses of env(1) and the shells, so that few collide with the program's own.
enum ExitStatus : int { kBadUsage = 2, kToolFailed = 125, kCannotRun = 126, kNotFound = 127 };

// Ends the tool with a message for the user.
class Failure : public std::runtime_error {
 public:
  Failure(ExitStatus status, const std::string& message)
      : runtime_error(message), status_(status) {}
  Failure(ExitStatus status, const std::string& message, int error)
      : Failure(status, message + ": " + std::strerror(error)) {}

  [[nodiscard]] ExitStatus status() const { return status_; }

 private:
  ExitStatus status_;
};

}  // namespace pinwatch::tool
