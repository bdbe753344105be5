#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "tools/event.h"

namespace pinwatch::tool {

// The trace file, in JSON Lines. docs/tool.md gives its format.
class JsonReport {
 public:
  // Opens the file, but leaves what it holds until begin(): the program may yet fail to start.
  explicit JsonReport(std::string path);

  void begin();
  void add(const Event& event);
  void flush();
  // Says so if any write has failed.
  void finish(uint64_t lost);

 private:
  void write(const std::string& line);

  std::string path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  int error_ = 0;
};

}  // namespace pinwatch::tool
