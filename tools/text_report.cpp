#include "tools/text_report.h"

#include <fmt/format.h>

#include <array>
#include <cstdio>

namespace pinwatch::tool {
namespace {

// In UTF-8 the second set of control characters is 0xc2 followed by 0x80 to 0x9f.
std::string printable(std::string_view text) {
  std::string result;
  const auto byte_at = [&](size_t index) {
    return index < text.size() ? static_cast<unsigned char>(text[index]) : 0U;
  };
  for (size_t index = 0; index < text.size(); ++index) {
    const unsigned byte = byte_at(index);
    if (byte == 0xc2 && byte_at(index + 1) >= 0x80 && byte_at(index + 1) < 0xa0) {
      result += fmt::format("\\u{:04x}", byte_at(++index));
    } else if (byte < 0x20 || byte == 0x7f) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += text[index];
    }
  }
  return result;
}

// In one piece, because the program writes there too.
void write(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

std::string counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_range(Range range) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(range.size());
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:#x}-{:#x} ({:.4g} {})", range.start, range.end, size, kUnits[unit]);
}

// Without parameters and template arguments, which can run to hundreds of characters.
std::string short_name(std::string_view function) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  std::string name;
  int depth = 0;
  for (; !function.empty(); function.remove_prefix(1)) {
    if (function.starts_with(kAnonymous)) function.remove_prefix(kAnonymous.size());
    if (depth == 0 && function.starts_with("operator")) {
      const size_t end = function.find('(', function.starts_with("operator()") ? 10 : 8);
      return name.append(function.substr(0, end));
    }
    if (function.starts_with('(') || function.starts_with('<')) ++depth;
    if (depth == 0) name += function.substr(0, 1);
    if (function.starts_with(')') || function.starts_with('>')) depth = std::max(depth - 1, 0);
    if (function.empty()) break;
  }
  return name;
}

std::string format_stack(const std::vector<Frame>& stack) {
  std::string text;
  for (size_t index = 0; index < stack.size(); ++index) {
    const Frame& frame = stack[index];
    const std::string_view module =
        std::string_view(frame.module).substr(frame.module.rfind('/') + 1);
    const std::string place = frame.file.empty() ? fmt::format("{}+{:#x}", module, frame.offset)
                                                 : fmt::format("{}:{}", frame.file, frame.line);
    text += fmt::format(
        "    #{:<2} {}\n", index,
        printable(frame.function.empty() ? place : short_name(frame.function) + " at " + place));
  }
  return text;
}

std::string format_registration(const trace::Registration& registration) {
  std::string text = fmt::format("  hit {} {}", trace::name_of(registration.kind),
                                 format_range(registration.range));
  if (registration.kind == trace::Kind::kWatch || registration.kind >= trace::Kind::kLibfabric) {
    return text + '\n';
  }
  text += registration.kind == trace::Kind::kIoUring
              ? fmt::format(", buffer {}", registration.lkey)
              : fmt::format(", lkey {:#x}, rkey {:#x}", registration.lkey, registration.rkey);
  if (registration.revoked) return text + ", revoked\n";
  return text + (registration.in_use ? ", in use\n" : ", idle\n");
}

}  // namespace

void say(std::string_view line) { write("pinwatch: " + printable(line) + '\n'); }

void TextReport::add(const Event& event) {
  std::string text = fmt::format("pinwatch: {}: {} {}\n  source {}, pid {}, thread {}\n",
                                 event.registration ? "invalidation" : "release", event.cause,
                                 format_range(event.range), event.source, event.process,
                                 event.thread != 0 ? std::to_string(event.thread) : "unknown");
  text += format_stack(event.stack);
  if (event.registration) {
    text += format_registration(*event.registration) + format_stack(event.registered_at);
    ++invalidations_[event.cause];
    if (event.registration->in_use) ++in_use_;
  } else {
    ++releases_;
  }
  write(text);
}

void TextReport::summarize(uint64_t registrations, uint64_t lost, bool all_releases) const {
  uint64_t total = 0;
  std::string causes;
  for (const auto& [cause, count] : invalidations_) {
    total += count;
    causes += fmt::format("{}{} {}", causes.empty() ? "" : ", ", count, cause);
  }
  std::string line = fmt::format("summary: {}, {}", counted(registrations, "registration"),
                                 counted(total, "invalidation"));
  if (total != 0) line += fmt::format(" ({}; {} in use)", causes, in_use_);
  if (all_releases) line += ", " + counted(releases_, "other release");
  if (lost != 0) line += ", " + counted(lost, "event") + " lost";
  say(line);
}

}  // namespace pinwatch::tool
