#include "tools/output/text.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>

#include "base/utf8.h"

namespace pinwatch::tool {
namespace {

bool is_harmless(uint32_t point) {
  const bool controls = point < 0x20 || (point >= 0x7f && point < 0xa0);
  const bool reorders =
      (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
  return !controls && !reorders;
}

// Estimates the width of text in a terminal. It can be too high, but is never too low.
size_t columns_of(std::string_view text) {
  size_t columns = 0;
  for (const char byte : text) {
    const int ones = std::countl_one(static_cast<unsigned char>(byte));
    if (ones != 1) columns += ones >= 3 ? 2 : 1;
  }
  return columns;
}

// The bytes of the longest start that fits.
size_t fitting(std::string_view text, size_t columns) {
  size_t bytes = 0;
  for (size_t used = 0; bytes < text.size();) {
    const size_t length = std::max<size_t>(first_character(text.substr(bytes)).length, 1);
    used += columns_of(text.substr(bytes, length));
    if (used > columns) break;
    bytes += length;
  }
  return bytes;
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

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [length, point] = first_character(text);
    if (length != 0 && is_harmless(point)) {
      result += text.substr(0, length);
    } else if (length > 1) {
      result += fmt::format("\\u{:04x}", point);
    } else {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string keep_start(std::string_view text, size_t columns) {
  if (columns_of(text) <= columns) return std::string(text);
  return std::string(text.substr(0, fitting(text, columns - 3))) + "...";
}

std::string keep_end(std::string_view text, size_t columns) {
  const size_t all = columns_of(text);
  if (all <= columns) return std::string(text);
  return "..." + std::string(text.substr(fitting(text, all - columns + 4)));
}

std::string wrapped(std::string_view text, std::string_view indent) {
  std::string lines;
  for (size_t room = kColumns;; room = kColumns - indent.size()) {
    size_t end = fitting(text, room);
    const size_t space = text.rfind(' ', end);
    if (end < text.size() && space != std::string_view::npos && space > indent.size()) end = space;
    lines.append(text.substr(0, end)) += '\n';
    text.remove_prefix(std::min(text.find_first_not_of(' ', end), text.size()));
    if (text.empty()) return lines;
    lines += indent;
  }
}

std::string coloured(std::string_view text, Colour colour, FILE* stream) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value != nullptr ? value : "");
  };
  if (isatty(fileno(stream)) == 0 || !variable("NO_COLOR").empty() || variable("TERM") == "dumb") {
    return std::string(text);
  }
  return fmt::format("\x1b[1;{}m{}\x1b[0m", static_cast<int>(colour), text);
}

void put(FILE* stream, std::string_view text) { std::fwrite(text.data(), 1, text.size(), stream); }

void say(std::string_view sentence) {
  put(stderr, wrapped("pinwatch: " + printable(sentence), "  "));
}

std::string counted(uint64_t count, std::string_view noun) {
  const std::string_view plural = noun.ends_with('s') ? "es" : "s";
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

std::string format_bytes(uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 1024; ++unit) size /= 1024;
  return fmt::format("{:.4g} {}", size, kUnits.at(unit));
}

std::string format_time(int64_t nanoseconds) {
  constexpr std::array kUnits{"ns", "us", "ms", "s"};
  auto time = static_cast<double>(nanoseconds);
  size_t unit = 0;
  for (; time >= 1000 && unit + 1 < kUnits.size(); ++unit) time /= 1000;
  return fmt::format("{:.4g} {}", time, kUnits[unit]);
}

std::string format_range(Range range) {
  return fmt::format("{:#x}-{:#x} ({})", range.start, range.end, format_bytes(range.size()));
}

std::string format_frame(const Frame& frame, size_t columns) {
  const std::string_view module =
      std::string_view(frame.module).substr(frame.module.rfind('/') + 1);
  const std::string place =
      printable(frame.file.empty() ? fmt::format("{}+{:#x}", module, frame.offset)
                                   : fmt::format("{}:{}", frame.file, frame.line));
  if (frame.function.empty()) return keep_end(place, columns);
  const std::string name = keep_end(printable(short_name(frame.function)), columns / 2) + " at ";
  return name + keep_end(place, columns - columns_of(name));
}

std::string format_stack(const Stack& stack, size_t most) {
  std::string text;
  for (size_t index = 0; index < std::min(stack.size(), most); ++index) {
    text += fmt::format("    #{:<2} {}\n", index, format_frame(stack[index], kColumns - 9));
  }
  return text;
}

}  // namespace pinwatch::tool
