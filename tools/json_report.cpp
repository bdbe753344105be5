#include "tools/json_report.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "tools/failure.h"
#include "tools/text_report.h"

namespace pinwatch::tool {
namespace {

using Json = nlohmann::ordered_json;

std::string hex(uint64_t value) { return fmt::format("{:#x}", value); }

Json to_json(const std::vector<Frame>& stack) {
  Json frames = Json::array();
  for (const Frame& frame : stack) {
    Json item{{"module", frame.module}, {"offset", hex(frame.offset)}};
    if (!frame.function.empty()) item["function"] = frame.function;
    if (!frame.file.empty()) item.update({{"file", frame.file}, {"line", frame.line}});
    frames.push_back(std::move(item));
  }
  return frames;
}

// A path need not be UTF-8.
std::string to_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace

JsonReport::JsonReport(std::string path)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "ae"), std::fclose) {
  if (file_ == nullptr) throw Failure(kToolFailed, "cannot write " + path_, errno);
}

void JsonReport::begin() {
  // A pipe or a terminal has nothing to cut.
  if (ftruncate(fileno(file_.get()), 0) != 0 && errno != EINVAL) error_ = errno;
}

void JsonReport::add(const Event& event) {
  Json line{{"type", event.registration ? "invalidation" : "release"},
            {"version", trace::kFileVersion},
            {"time_ns", event.time},
            {"cause", event.cause},
            {"source", event.source},
            {"start", hex(event.range.start)},
            {"end", hex(event.range.end)},
            {"pid", event.process},
            {"tid", event.thread},
            {"stack", to_json(event.stack)}};
  if (const auto& hit = event.registration) {
    line["registration"] = {{"kind", trace::name_of(hit->kind)},
                            {"start", hex(hit->range.start)},
                            {"end", hex(hit->range.end)},
                            {"lkey", hit->lkey},
                            {"rkey", hit->rkey},
                            {"in_use", hit->in_use},
                            {"revoked", hit->revoked},
                            {"stack", to_json(event.registered_at)}};
  }
  write(to_line(line));
}

void JsonReport::write(const std::string& line) {
  if (std::fputs(line.c_str(), file_.get()) == EOF) error_ = errno;
}

void JsonReport::flush() {
  if (std::fflush(file_.get()) != 0) error_ = errno;
}

void JsonReport::finish(uint64_t lost) {
  if (lost != 0) {
    write(to_line({{"type", "lost"}, {"version", trace::kFileVersion}, {"count", lost}}));
  }
  flush();
  if (error_ != 0) say(fmt::format("{} is incomplete: {}", path_, std::strerror(error_)));
}

}  // namespace pinwatch::tool
