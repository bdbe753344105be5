#include "tools/output/outputs.h"

#include <fmt/format.h>

#include "tools/failure.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

std::string microseconds(int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

}  // namespace

Timeline::Timeline(const std::string& pattern)
    : file_(pattern), gathered_(std::tmpfile(), std::fclose) {
  if (gathered_ == nullptr) throw Failure(kToolFailed, "cannot make a temporary file", errno);
}

// Two hosts can have the same pid, so processes go by our numbers.
void Timeline::add(const Event& event, const Process& process) {
  std::string text;
  if (process.number > processes_named_) {
    text +=
        fmt::format(R"({}{{"ph":"M","name":"process_name","pid":{},"args":{{"name":{}}}}})",
                    processes_named_ == 0 ? "" : ",\n", process.number, json_string(process.label));
    processes_named_ = process.number;
  }
  const Frame* site = event.stacks.own.call_site();
  const int64_t took =
      std::clamp<int64_t>(event.cost.nanoseconds, 0, std::max<int64_t>(event.time, 0));
  text += fmt::format(
      ",\n"
      R"({{{},"name":"{}","pid":{},"tid":{},"ts":{},"args":{{"range":"{}","cause":"{}","lkey":{},"rkey":{},"domains":"{:#x}","at":{}}}}})",
      took != 0 ? R"("ph":"X","dur":)" + microseconds(took) : R"("ph":"i","s":"t")",
      name_of(event.type), process.number, event.thread, microseconds(event.time - took),
      format_range(event.range), trace::has_cause(event.type) ? event.cause_name() : "",
      event.registration.lkey, event.registration.rkey, event.registration.domains,
      json_string(site == nullptr ? "" : format_frame(*site, 2 * kColumns)));
  if (event.cost.pins) {
    text += fmt::format(
        ",\n"
        R"({{"ph":"C","name":"pinned","pid":{},"ts":{},"args":{{"bytes":{}}}}})",
        process.number, microseconds(event.time), process.pinned);
  }
  std::fwrite(text.data(), 1, text.size(), gathered_.get());
}

bool Timeline::finish() {
  if (std::fflush(gathered_.get()) != 0 || std::ferror(gathered_.get()) != 0) {
    say(path() + " was not written: its temporary file met a full disk or a file size limit");
    return false;
  }
  std::rewind(gathered_.get());
  file_.begin();
  file_.write("{\"traceEvents\":[\n");
  std::array<char, 65536> piece{};
  while (const size_t bytes = std::fread(piece.data(), 1, piece.size(), gathered_.get())) {
    file_.write({piece.data(), bytes});
  }
  file_.write("\n]}\n");
  return file_.finish();
}

}  // namespace pinwatch::tool
