#include "tools/analysis/inputs.h"

#include <fmt/format.h>
#include <simdjson.h>

#include <charconv>
#include <optional>
#include <utility>

#include "tools/analysis/lines.h"
#include "tools/output/text.h"
#include "trace/line.h"

namespace pinwatch::tool {
namespace {

namespace json = simdjson::dom;

static_assert(kBytesAfterLine >= simdjson::SIMDJSON_PADDING);
constexpr size_t kDeepest = 64;

// The fields of an object. A null one counts as absent.
class Fields {
 public:
  explicit Fields(json::object object)
      : first_(object.begin()), end_(object.end()), next_(first_) {}

  template <class Value>
  std::optional<Value> find(std::string_view name, const char* wanted) {
    json::element found;
    Value value;
    if (!find(name, found) || found.is_null()) return std::nullopt;
    if (found.get(value) != simdjson::SUCCESS) {
      throw BadLine(fmt::format("\"{}\" is not {}", name, wanted));
    }
    return value;
  }

  template <class Number>
  Number number(std::string_view name, Number absent = 0) {
    const auto value = find<uint64_t>(name, "a whole number of 0 or more");
    if (!value) return absent;
    if (!std::in_range<Number>(*value)) throw BadLine(fmt::format("\"{}\" is too large", name));
    return static_cast<Number>(*value);
  }

  bool flag(std::string_view name) { return find<bool>(name, "true or false").value_or(false); }

  std::string_view text(std::string_view name, bool needed = false) {
    const auto value = find<std::string_view>(name, "a string");
    if (!value && needed) throw BadLine(fmt::format("\"{}\" is missing", name));
    return value.value_or("");
  }

  uint64_t address_or_zero(std::string_view name) { return text(name).empty() ? 0 : address(name); }

  uint64_t address(std::string_view name) {
    const std::string_view digits = text(name, true);
    uint64_t value = 0;
    if (digits.starts_with("0x")) {
      const auto [stop, error] = std::from_chars(digits.begin() + 2, digits.end(), value, 16);
      if (error == std::errc() && stop == digits.end()) return value;
    }
    throw BadLine(fmt::format(R"("{}" is not a hex string such as "0x1000")", name));
  }

  Range range() {
    const Range found{address("start"), address("end")};
    if (found.start > found.end) throw BadLine(R"("end" lies before "start")");
    return found;
  }

  // One past the last for a name that is not known.
  template <class Choice>
  Choice one_of(std::span<const std::string_view> names, std::string_view name,
                bool needed = false) {
    return static_cast<Choice>(std::ranges::find(names, text(name, needed)) - names.begin());
  }

 private:
  // The search goes on from the last field that was found. So it takes one comparison when fields
  // are asked for in the order in which we write them.
  bool find(std::string_view name, json::element& value) {
    const auto search = [&](json::object::iterator field, json::object::iterator end) {
      for (; field != end; ++field) {
        if (!field.key_equals(name)) continue;
        value = field.value();
        next_ = ++field;
        return true;
      }
      return false;
    };
    return search(next_, end_) || search(first_, next_);
  }

  json::object::iterator first_, end_, next_;
};

class EventReader {
 public:
  EventReader(const TraceParser::Name& name, StackCache& stacks) : name_(name), stacks_(stacks) {}

  // Null for a type that is no event, or that a later version has added.
  const Event* read(json::element element) {
    json::object object;
    if (element.get(object) != simdjson::SUCCESS) throw BadLine("it is not a JSON object");
    Fields line(object);
    const std::string_view type = line.text("type", true);
    if (const int version = line.number("version", 1); version > trace::kFileVersion) {
      throw BadLine(fmt::format("its format version is {}, which needs a newer pinwatch", version));
    }
    if (type == "lost") add_at_most(lost, line.number<uint64_t>("count"));
    const auto* known = std::ranges::find(trace::kTypes, type);
    if (known == trace::kTypes.end()) return nullptr;
    static_cast<trace::Facts&>(event_) = {.type = static_cast<Type>(known - trace::kTypes.begin())};
    event_.time = line.number<int64_t>("time_ns");
    if (const std::string_view host = line.text("host"); host != event_.host) {
      event_.host = bounded_name(host);
    }
    event_.rank = line.number("rank", -1);
    event_.process = line.number<int>("pid");
    event_.thread = line.number<int>("tid");
    event_.sanitized = line.flag("sanitized");
    read_particulars(line);
    event_.range = line.range();
    event_.stacks = {.own = stack(line, "stack")};
    if (trace::has_registration(event_.type)) read_registration(line);
    if (trace::has_release_stack(event_.type)) {
      event_.stacks.released_at = stack(line, "release_stack");
    }
    return &event_;
  }

  uint64_t lost = 0;

 private:
  void read_particulars(Fields& line) {
    const Type type = event_.type;
    if (trace::has_cause(type)) {
      event_.cause = 1U << line.one_of<unsigned>(trace::kCauses, "cause", true);
      event_.source = 1U << line.one_of<unsigned>(trace::kSources, "source");
      event_.call = trace::CallName(line.text("call"));
      event_.through_glibc = line.flag("through_glibc");
    }
    if (trace::has_cost(type)) event_.cost.pins = line.flag("pins");
    if (trace::has_operation(type)) {
      event_.operation = line.one_of<trace::Operation>(trace::kOperations, "operation");
    }
    if (type == Type::kRegistration) {
      event_.cost.inner = line.flag("inner");
      event_.cost.nanoseconds = line.number<int64_t>("duration_ns");
      event_.cost.memlock = line.number<uint64_t>("memlock");
      event_.cost.background = line.flag("background");
    } else if (type == Type::kFailedRegistration) {
      event_.refusal = {line.number<int32_t>("errno"),
                        line.one_of<trace::Fault>(trace::kFaults, "fault"),
                        line.number("memlock", UINT64_MAX), line.number<uint64_t>("pinned"),
                        line.number<uint64_t>("max_keys")};
      event_.count = line.number<uint64_t>("count");
    } else if (type == Type::kFollowed) {
      event_.registration.kind = line.one_of<trace::Kind>(trace::kKinds, "kind");
      event_.count = line.number<uint64_t>("count");
    } else if (type == Type::kUnfollowed) {
      event_.gap = line.one_of<trace::Gap>(trace::kGaps, "what");
      event_.number = line.number<uint64_t>("number");
      event_.call = trace::CallName(line.text("name"));
    } else if (type == Type::kSetting) {
      event_.call = trace::CallName(line.text("name"));
    } else if (type == Type::kWriteAfterFree) {
      event_.offset = line.number<uint64_t>("offset");
      event_.count = line.number<uint64_t>("count");
    } else if (type == Type::kSlowdown) {
      event_.reason = line.one_of<trace::Reason>(trace::kReasons, "reason");
      event_.count = line.number<uint64_t>("count");
    }
  }

  void read_registration(Fields& line) {
    const auto object = line.find<json::object>("registration", "an object");
    if (!object) throw BadLine("\"registration\" is missing");
    Fields fields(*object);
    const auto kind = fields.one_of<trace::Kind>(trace::kKinds, "kind", true);
    event_.registration = {fields.range(),
                           fields.number<uint32_t>("lkey"),
                           fields.number<uint32_t>("rkey"),
                           kind,
                           fields.flag("in_use"),
                           fields.flag("revoked"),
                           fields.flag("chunk"),
                           fields.address_or_zero("domains"),
                           fields.address_or_zero("wide_key")};
    if (!fields.text("memory").empty()) {
      event_.registration.memory = fields.one_of<uint32_t>(trace::kMemories, "memory");
      event_.registration.device = fields.number<int32_t>("device");
    }
    event_.stacks.registered_at = stack(fields, "stack");
  }

  // Nearly every stack has come before, and is known by its hash. Only a new one is looked at
  // closely.
  Stack stack(Fields& object, std::string_view name) {
    const auto list = object.find<json::array>(name, "an array");
    if (!list || list->size() == 0) return {};
    return stacks_.get(hash_of(*list), [&] {
      std::vector<Frame> frames;
      for (const json::element element : *list) {
        json::object fields;
        if (element.get(fields) != simdjson::SUCCESS) {
          throw BadLine(fmt::format("a frame of \"{}\" is not an object", name));
        }
        Fields frame(fields);
        frames.push_back({bounded_name(frame.text("module")), frame.address("offset"),
                          bounded_name(frame.text("function")), bounded_name(frame.text("file")),
                          frame.number<int>("line")});
      }
      return name_(std::move(frames), event_);
    });
  }

  // Code that has no module was generated, and is its process's own.
  [[nodiscard]] uint64_t hash_of(json::array frames) const {
    uint64_t hash = 0;
    for (const json::element frame : frames) {
      hash = mixed(hash, static_cast<uint64_t>(frame.type()));
      if (!frame.is_object()) continue;
      bool has_module = false;
      for (const auto [key, value] : json::object(frame)) {
        std::string_view text;
        uint64_t number = 0;
        if (value.get(text) != simdjson::SUCCESS && value.get(number) != simdjson::SUCCESS) {
          number = ~static_cast<uint64_t>(value.type());
        }
        hash = mixed(hash, mixed(mixed(number, key), text));
        has_module |= key == "module" && !text.empty();
      }
      if (!has_module) {
        hash = mixed(mixed(hash, event_.host), static_cast<uint64_t>(event_.process));
      }
    }
    return hash;
  }

  const TraceParser::Name& name_;
  StackCache& stacks_;
  Event event_;
};

// Throws, unless the line is a last one that was cut off.
void explain(simdjson::error_code error, std::string_view line) {
  if (error == simdjson::DEPTH_ERROR) throw BadLine("it is nested over 64 deep");
  // Without this check, a whole file of such lines would look like one line that is cut off.
  if (line.find('\r') < line.find_last_not_of(" \t\r\n")) {
    throw BadLine("its lines end in CR alone, where JSON Lines needs LF or CRLF");
  }
  // A crash may also leave a file longer than what was written to it.
  const bool is_cut_off =
      !line.ends_with('\n') && (line.starts_with('{') || line.starts_with('\0'));
  if (!is_cut_off) throw BadLine("it is not valid JSON");
}

}  // namespace

uint64_t TraceParser::parse(const std::string& path, const std::function<void(const Event&)>& take,
                            const std::function<void(size_t bytes)>& progress) {
  json::parser parser;
  if (parser.allocate(1 << 14, kDeepest + 1) != simdjson::SUCCESS) throw std::bad_alloc();
  EventReader reader(name_, stacks_);
  const auto take_line = [&](std::string_view line, uint64_t number) {
    json::element element;
    const simdjson::error_code error = parser.parse(line.data(), line.size(), false).get(element);
    if (error != simdjson::SUCCESS) {
      explain(error, line);
      say(fmt::format("warning: {}:{}: the last line is cut off, and was left out", path, number));
    } else if (const Event* event = reader.read(element)) {
      take(*event);
    }
  };
  for_each_line(path, kToolFailed, take_line, progress);
  return reader.lost;
}

}  // namespace pinwatch::tool
