#include "tools/output/output_file.h"

#include <unistd.h>

#include <cerrno>

#include "base/file_name.h"
#include "tools/failure.h"
#include "tools/output/text.h"

namespace pinwatch::tool {

OutputFile::OutputFile(const std::string& pattern) : file_(nullptr, std::fclose) {
  expand_file_name(pattern, getpid(), [&](std::string_view piece) { path_ += piece; });
  file_.reset(std::fopen(path_.c_str(), "ae"));
  if (file_ == nullptr) throw Failure(kToolFailed, "cannot write " + path_, errno);
}

void OutputFile::begin() {
  // A pipe or a terminal cannot be truncated, which is no error.
  if (ftruncate(fileno(file_.get()), 0) != 0 && errno != EINVAL) error_ = errno;
}

void OutputFile::write(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size()) error_ = errno;
}

void OutputFile::flush() {
  if (std::fflush(file_.get()) != 0) error_ = errno;
}

bool OutputFile::finish() {
  // A network file system may report a full disk only now.
  if (std::fclose(file_.release()) != 0) error_ = errno;
  if (error_ != 0) say(path_ + " is incomplete: " + std::strerror(error_));
  return error_ == 0;
}

}  // namespace pinwatch::tool
