// --trace: the events in the Trace Event Format, which Perfetto opens.
#pragma once

#include "tools/analysis/pinned.h"
#include "tools/output/output_file.h"

namespace pinwatch::tool {

// It gathers them in a temporary file, so that a failure leaves an older timeline as it was.
class Timeline {
 public:
  explicit Timeline(const std::string& pattern);

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  void add(const Event& event, const Process& process);
  bool finish();

 private:
  OutputFile file_;
  std::unique_ptr<FILE, int (*)(FILE*)> gathered_;
  size_t processes_named_ = 0;
};

}  // namespace pinwatch::tool
