#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

namespace pinwatch::tool {

// Opening it shows that it can be written. What it holds stays until begin(), since the work may
// yet fail to start.
class OutputFile {
 public:
  // %p and %r in the name are expanded.
  explicit OutputFile(const std::string& pattern);

  [[nodiscard]] const std::string& path() const { return path_; }

  void begin();
  void write(std::string_view text);
  void flush();
  // Closes it. Says so if any write has failed, and returns whether none has.
  bool finish();

 private:
  std::string path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  int error_ = 0;
};

}  // namespace pinwatch::tool
