#include "tools/output/outputs.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace pinwatch::tool {
namespace {

using Json = nlohmann::ordered_json;

std::string hex(uint64_t value) { return fmt::format("{:#x}", value); }

Json to_json(const Stack& stack) {
  Json frames = Json::array();
  for (const Frame& frame : stack) {
    Json item{{"module", frame.module}, {"offset", hex(frame.offset)}};
    if (!frame.function.empty()) item["function"] = frame.function;
    if (!frame.file.empty()) item.update({{"file", frame.file}, {"line", frame.line}});
    frames.push_back(std::move(item));
  }
  return frames;
}

std::string dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::string to_line(const Event& event) {
  Json line{{"type", trace::kTypes.at(static_cast<size_t>(event.type))},
            {"version", trace::kFileVersion},
            {"time_ns", event.time},
            {"host", event.host}};
  if (event.rank >= 0) line["rank"] = event.rank;
  line.update({{"pid", event.process}, {"tid", event.thread}});
  if (trace::has_cause(event.type)) {
    line.update({{"cause", event.cause}, {"source", event.source}});
  } else {
    line["pins"] = event.cost.pins;
  }
  line.update({{"start", hex(event.range.start)}, {"end", hex(event.range.end)}});
  line["stack"] = to_json(event.stack);
  if (const trace::Registration& hit = event.registration; event.type != Type::kMemoryChange) {
    line.update({{"lkey", hit.lkey}, {"rkey", hit.rkey}});
    line["registration"] = {{"kind", name_of(hit.kind)}, {"start", hex(hit.range.start)},
                            {"end", hex(hit.range.end)}, {"lkey", hit.lkey},
                            {"rkey", hit.rkey},          {"in_use", hit.in_use},
                            {"revoked", hit.revoked},    {"stack", to_json(event.registered_at)}};
  }
  if (event.type == Type::kStaleKey) line["release_stack"] = to_json(event.lost_at);
  if (event.type == Type::kRegistration) {
    line.update({{"inner", event.cost.inner},
                 {"duration_ns", event.cost.nanoseconds},
                 {"memlock", event.cost.memlock}});
  }
  return dump(line) + '\n';
}

std::string line_for_lost(uint64_t count) {
  return dump({{"type", "lost"}, {"version", trace::kFileVersion}, {"count", count}}) + '\n';
}

std::string json_string(const std::string& text) { return dump(text); }

}  // namespace pinwatch::tool
