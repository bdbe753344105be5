// Writes the lines of a trace file, for a traced process and for the tool. docs/trace-format.md
// gives their format. It allocates only if `Text::append(std::string_view)` does.
#pragma once

#include <charconv>
#include <concepts>

#include "base/utf8.h"
#include "trace/format.h"

namespace pinwatch::trace {

inline constexpr size_t kLongestLine = size_t{1} << 20;

// What is not known is empty.
struct FrameNames {
  std::string_view module;
  uint64_t offset = 0;
  std::string_view function{};
  std::string_view file{};
  int line = 0;
};

template <class Text>
class LineWriter {
 public:
  explicit LineWriter(Text& text) : text_(text) {}

  // `frames_of(stack)` gives a range, and `names_of(frame)` the FrameNames of one of its items.
  template <class AnyStack>
  void add_event(const Facts& event, std::string_view host, const Stacks<AnyStack>& stacks,
                 auto frames_of, auto names_of) {
    begin(name_of(event.type));
    add("time_ns", event.time);
    add("host", host);
    if (event.rank >= 0) add("rank", event.rank);
    add("pid", event.process);
    add("tid", event.thread);
    if (event.sanitized) add("sanitized", true);
    add_particulars(event);
    add_range(event.range);
    add_stack("stack", frames_of(stacks.own), names_of);
    if (has_registration(event.type)) {
      add_registration(event.registration);
      add_stack("stack", frames_of(stacks.registered_at), names_of);
      text_.append("}");
    }
    if (has_release_stack(event.type)) {
      add_stack("release_stack", frames_of(stacks.released_at), names_of);
    }
    text_.append("}\n");
  }

  void add_lost(uint64_t count) {
    begin("lost");
    add("count", count);
    text_.append("}\n");
  }

  // With its quotes. Bytes that are not UTF-8 are replaced.
  void add_value(std::string_view string) {
    text_.append("\"");
    while (!string.empty()) {
      const auto* special = std::ranges::find_if(string, [](unsigned char byte) {
        return byte < 0x20 || byte >= 0x80 || byte == '"' || byte == '\\';
      });
      text_.append(std::string_view(string.begin(), special));
      string = {special, string.end()};
      if (!string.empty()) string.remove_prefix(add_special_character(string));
    }
    text_.append("\"");
  }

 private:
  size_t add_special_character(std::string_view string) {
    const auto [length, point] = first_character(string);
    if (length == 1) {
      text_.append(point < 0x10 ? "\\u000" : "\\u00");
      add_value(point, 16);
    } else {
      text_.append(length == 0 ? "\xef\xbf\xbd" : std::string_view(string.data(), length));
    }
    return std::max<size_t>(length, 1);
  }

  template <std::integral Number>
  void add_value(Number value, int base = 10) {
    if constexpr (std::is_same_v<Number, bool>) {
      text_.append(value ? "true" : "false");
    } else {
      std::array<char, 24> digits{};
      text_.append(std::string_view(digits.data(),
                                    std::to_chars(digits.begin(), digits.end(), value, base).ptr));
    }
  }

  void add_name(std::string_view name) {
    text_.append(",\"");
    text_.append(name);
    text_.append("\":");
  }

  void add(std::string_view name, auto value) {
    add_name(name);
    add_value(value);
  }

  void add_address(std::string_view name, uint64_t address) {
    add_name(name);
    text_.append("\"0x");
    add_value(address, 16);
    text_.append("\"");
  }

  void add_range(Range range) {
    add_address("start", range.start);
    add_address("end", range.end);
  }

  void begin(std::string_view type) {
    text_.append(R"({"type":)");
    add_value(type);
    add("version", kFileVersion);
  }

  void add_particulars(const Facts& event) {
    if (has_cause(event.type)) {
      add("cause", name_of_bit(event.cause, kCauses));
      add("source", name_of_bit(event.source, kSources));
      if (!event.call.text().empty()) add("call", event.call.text());
      if (event.through_glibc) add("through_glibc", true);
    }
    if (has_cost(event.type)) add("pins", event.cost.pins);
    if (has_operation(event.type)) add("operation", name_of(event.operation));
    if (event.type == Type::kRegistration) {
      add("inner", event.cost.inner);
      add("duration_ns", event.cost.nanoseconds);
      add("memlock", event.cost.memlock);
      if (event.cost.background) add("background", true);
    } else if (event.type == Type::kFailedRegistration) {
      add("errno", event.refusal.error);
      add("fault", name_at(kFaults, event.refusal.fault));
      if (event.refusal.memlock != UINT64_MAX) add("memlock", event.refusal.memlock);
      add("pinned", event.refusal.pinned);
      add("max_keys", event.refusal.max_keys);
      add("count", event.count);
    } else if (event.type == Type::kFollowed) {
      add("kind", name_of(event.registration.kind));
      add("count", event.count);
    } else if (event.type == Type::kUnfollowed) {
      add("what", name_at(kGaps, event.gap));
      add("number", event.number);
      add("name", event.call.text());
    } else if (event.type == Type::kSetting) {
      add("name", event.call.text());
    } else if (event.type == Type::kWriteAfterFree) {
      add("offset", event.offset);
      add("count", event.count);
    } else if (event.type == Type::kSlowdown) {
      add("reason", name_of(event.reason));
      add("count", event.count);
    }
  }

  // It leaves the object open.
  void add_registration(const Registration& registration) {
    add("lkey", registration.lkey);
    add("rkey", registration.rkey);
    text_.append(R"(,"registration":{"kind":)");
    add_value(name_of(registration.kind));
    add_range(registration.range);
    add("lkey", registration.lkey);
    add("rkey", registration.rkey);
    add("in_use", registration.in_use);
    add("revoked", registration.revoked);
    if (registration.chunk) add("chunk", true);
    if (registration.domains != 0) add_address("domains", registration.domains);
    if (registration.wide_key != 0) add_address("wide_key", registration.wide_key);
    if (!registration.is_on_gpu()) return;
    add("memory", name_at(kMemories, registration.memory));
    add("device", registration.device);
  }

  // Outer frames are left out where three such stacks could make a line too long.
  void add_stack(std::string_view name, const auto& frames, auto names_of) {
    add_name(name);
    text_.append("[");
    const size_t start = text_.size();
    for (const auto& item : frames) {
      if (text_.size() - start > kLongestLine / 4) break;
      const FrameNames frame = names_of(item);
      text_.append(text_.size() == start ? R"({"module":)" : R"(,{"module":)");
      add_value(frame.module);
      add_address("offset", frame.offset);
      if (!frame.function.empty()) add("function", frame.function);
      if (!frame.file.empty()) add("file", frame.file), add("line", frame.line);
      text_.append("}");
    }
    text_.append("]");
  }

  Text& text_;
};

}  // namespace pinwatch::trace
