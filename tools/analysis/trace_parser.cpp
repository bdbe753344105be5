#include "tools/analysis/inputs.h"

#include <fmt/format.h>

#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "tools/failure.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

using Json = nlohmann::json;
using BadLine = std::invalid_argument;

constexpr size_t kLongestLine = size_t{1} << 20;
constexpr int kDeepest = 64;

void check_depth(std::string_view line) {
  int depth = 0;
  bool in_string = false;
  for (size_t index = 0; index < line.size(); ++index) {
    const char letter = line[index];
    if (letter == '"') in_string = !in_string;
    if (in_string && letter == '\\') ++index;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kDeepest) {
      throw BadLine("it is nested over 64 deep");
    }
  }
}

// Null if it is absent.
const Json* find(const Json& object, const char* name, bool (Json::*is)() const noexcept,
                 const char* wanted) {
  const auto found = object.find(name);
  if (found == object.end() || found->is_null()) return nullptr;
  if (!((*found).*is)()) throw BadLine(fmt::format("\"{}\" is not {}", name, wanted));
  return &*found;
}

template <class Number>
Number number(const Json& object, const char* name, Number absent = 0) {
  const Json* value = find(object, name, &Json::is_number_unsigned, "a whole number of 0 or more");
  if (value == nullptr) return absent;
  if (!std::in_range<Number>(value->get<uint64_t>())) {
    throw BadLine(fmt::format("\"{}\" is too large", name));
  }
  return value->get<Number>();
}

bool flag(const Json& object, const char* name) {
  const Json* value = find(object, name, &Json::is_boolean, "true or false");
  return value != nullptr && value->get<bool>();
}

std::string text(const Json& object, const char* name, bool needed = false) {
  const Json* value = find(object, name, &Json::is_string, "a string");
  if (value == nullptr && needed) throw BadLine(fmt::format("\"{}\" is missing", name));
  return value != nullptr ? value->get<std::string>() : "";
}

uint64_t address(const Json& object, const char* name) {
  const std::string digits = text(object, name, true);
  const char* end = digits.data() + digits.size();
  uint64_t value = 0;
  if (digits.starts_with("0x")) {
    const auto [stop, error] = std::from_chars(digits.data() + 2, end, value, 16);
    if (error == std::errc() && stop == end) return value;
  }
  throw BadLine(fmt::format(R"("{}" is not a hex string such as "0x1000")", name));
}

Range range(const Json& object) {
  const Range found{address(object, "start"), address(object, "end")};
  if (found.start > found.end) throw BadLine(R"("end" lies before "start")");
  return found;
}

template <class Names>
std::string one_of(const Names& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end() ? name : "unknown";
}

Stack stack(const Json& object, const char* name) {
  Stack frames;
  const Json* list = find(object, name, &Json::is_array, "an array");
  if (list == nullptr) return frames;
  for (const Json& frame : *list) {
    if (!frame.is_object()) throw BadLine(fmt::format("a frame of \"{}\" is not an object", name));
    frames.push_back({text(frame, "module"), address(frame, "offset"), text(frame, "function"),
                      text(frame, "file"), number<int>(frame, "line")});
  }
  return frames;
}

void read_registration(const Json& line, Event& event) {
  const Json* object = find(line, "registration", &Json::is_object, "an object");
  if (object == nullptr) throw BadLine("\"registration\" is missing");
  const auto* kind =
      std::find(trace::kKinds.begin(), trace::kKinds.end(), text(*object, "kind", true));
  event.registration = {range(*object),
                        number<uint32_t>(*object, "lkey"),
                        number<uint32_t>(*object, "rkey"),
                        static_cast<trace::Kind>(kind - trace::kKinds.begin()),
                        flag(*object, "in_use"),
                        flag(*object, "revoked")};
  event.registered_at = stack(*object, "stack");
}

// Nothing for a type that is no event, or that a later version has added.
std::optional<Event> to_event(const Json& line, uint64_t& lost) {
  if (!line.is_object()) throw BadLine("it is not a JSON object");
  const std::string type = text(line, "type", true);
  if (const int version = number(line, "version", 1); version > trace::kFileVersion) {
    throw BadLine(fmt::format("its format version is {}, which needs a newer pinwatch", version));
  }
  if (type == "lost") add_at_most(lost, number<uint64_t>(line, "count"));
  const auto* known = std::find(trace::kTypes.begin(), trace::kTypes.end(), type);
  if (known == trace::kTypes.end()) return std::nullopt;
  Event event;
  event.type = static_cast<Type>(known - trace::kTypes.begin());
  event.time = number<int64_t>(line, "time_ns");
  event.host = text(line, "host");
  event.rank = number(line, "rank", -1);
  event.process = number<int>(line, "pid");
  event.thread = number<int>(line, "tid");
  event.cause = one_of(trace::kCauses, text(line, "cause", trace::has_cause(event.type)));
  event.source = one_of(trace::kSources, text(line, "source"));
  event.range = range(line);
  event.stack = stack(line, "stack");
  event.lost_at = stack(line, "release_stack");
  event.cost = {flag(line, "pins"), flag(line, "inner"), number<int64_t>(line, "duration_ns"),
                number<uint64_t>(line, "memlock")};
  if (event.type != Type::kMemoryChange) read_registration(line, event);
  return event;
}

// Nothing at the end of the file. The line has its newline, if there was one.
std::optional<std::string_view> next_line(std::istream& file, std::vector<char>& buffer) {
  file.getline(buffer.data(), static_cast<std::streamsize>(buffer.size()));
  const auto length = static_cast<size_t>(file.gcount());
  if (length == 0) return std::nullopt;
  if (file.fail()) throw BadLine("it is longer than 1 MiB");
  if (!file.eof()) buffer[length - 1] = '\n';
  return std::string_view(buffer.data(), length);
}

// A crash may also leave a file longer than what was written to it.
bool is_cut_off(std::string_view line) {
  return !line.ends_with('\n') && (line.starts_with('{') || line.starts_with('\0'));
}

}  // namespace

uint64_t parse_trace(const std::string& path, const std::function<void(Event&)>& take) {
  std::ifstream file(path == "-" ? "/dev/stdin" : path, std::ios::binary);
  if (!file) throw Failure(kToolFailed, "cannot read " + path, errno);
  std::vector<char> buffer(kLongestLine + 2);
  uint64_t lost = 0;
  uint64_t number = 1;
  try {
    for (; std::optional<std::string_view> line = next_line(file, buffer); ++number) {
      if (line->starts_with("\xef\xbb\xbf")) line->remove_prefix(3);  // files may have been joined
      if (line->starts_with("\xff\xfe") || line->starts_with("\xfe\xff")) {
        throw BadLine("it is UTF-16, not UTF-8");
      }
      if (line->find_first_not_of(" \t\r\n") == std::string_view::npos) continue;
      check_depth(*line);
      const Json parsed = Json::parse(*line, nullptr, false);
      if (parsed.is_discarded()) {
        // Without this check, a whole file of such lines would look like one line that is cut off.
        if (line->find('\r') < line->find_last_not_of(" \t\r\n")) {
          throw BadLine("its lines end in CR alone, where JSON Lines needs LF or CRLF");
        }
        if (!is_cut_off(*line)) throw BadLine("it is not valid JSON");
        say(fmt::format("warning: {}:{}: the last line is cut off, and was left out", path,
                        number));
      } else if (std::optional<Event> event = to_event(parsed, lost)) {
        take(*event);
      }
    }
  } catch (const BadLine& bad) {
    throw Failure(kToolFailed, fmt::format("{}:{}: {}", path, number, bad.what()));
  }
  if (file.bad()) throw Failure(kToolFailed, "cannot read " + path, errno);
  return lost;
}

}  // namespace pinwatch::tool
