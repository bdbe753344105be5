#include "tools/output/text.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "base/loader/loader.h"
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

// A line must not end between "8" and "MiB", so that a search finds the size.
bool is_a_unit(std::string_view text) {
  const std::string_view word = text.substr(0, text.find_first_of(" ,.;)"));
  return word == "B" || (word.size() == 3 && word.ends_with("iB"));
}

// A reader that has gone, or a stream that the user has closed, is no failure of ours.
int stream_error = 0;
void note_stream_error() {
  if (errno != EPIPE && errno != EBADF && errno != EAGAIN) stream_error = errno;
}

}  // namespace

std::string short_name(std::string_view function) {
  if (function.starts_with("py::")) return std::string(function);  // such as py::<module>
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  const bool has_result_type = function.find(">(") != std::string_view::npos;  // a template has
  if (function.ends_with(") const")) function.remove_suffix(6);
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
  return has_result_type ? name.substr(name.rfind(' ') + 1) : name;
}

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
    size_t space = text.rfind(' ', end);
    if (space != std::string_view::npos && space != 0 && is_a_unit(text.substr(space + 1))) {
      space = text.rfind(' ', space - 1);
    }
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

void put(FILE* stream, std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stream) != text.size()) note_stream_error();
}

void flush_stdout() {
  if (std::fflush(stdout) != 0) note_stream_error();
}

bool finish_standard_streams() {
  flush_stdout();
  if (stream_error == 0) return true;
  say(std::string("the output is incomplete: ") + std::strerror(stream_error));
  return false;
}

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
  if (time >= 10000) return fmt::format("{:.0f} s", time);
  return fmt::format("{:.4g} {}", time, kUnits[unit]);
}

std::string format_range(Range range) {
  return fmt::format("{:#x}-{:#x} ({})", range.start, range.end, format_bytes(range.size()));
}

std::string format_date(int64_t nanoseconds_since_1970) {
  const time_t seconds = nanoseconds_since_1970 / 1000000000;
  tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%T", gmtime_r(&seconds, &parts));
  return fmt::format("{}.{:06}Z", text.data(), nanoseconds_since_1970 % 1000000000 / 1000);
}

std::string format_ranks(std::span<const int> ranks) {
  if (ranks.empty()) return {};
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (auto first = ranks.begin(); first != ranks.end();) {
    auto last = first;
    while (std::next(last) != ranks.end() && *std::next(last) - 1 == *last) ++last;
    text += fmt::format("{}{}", first == ranks.begin() ? "" : ", ", *first);
    if (last != first) text += fmt::format("-{}", *last);
    first = std::next(last);
  }
  return text;
}

std::string place_of(const Frame& frame) {
  if (!frame.file.empty()) {
    return frame.line != 0 ? fmt::format("{}:{}", frame.file, frame.line) : frame.file;
  }
  if (frame.module.empty()) return fmt::format("{:#x}", frame.offset);
  return fmt::format("{}+{:#x}", file_name_in(frame.module), frame.offset);
}

std::string format_frame(const Frame& frame, size_t columns) {
  const std::string place = printable(place_of(frame));
  if (frame.function.empty()) return keep_end(place, columns);
  const std::string name = keep_end(printable(short_name(frame.function)), columns / 2) + " at ";
  return name + keep_end(place, columns - columns_of(name));
}

std::string format_stack(std::span<const Frame> frames, size_t most) {
  std::string text;
  for (size_t index = 0; index < std::min(frames.size(), most); ++index) {
    text += fmt::format("    #{:<2} {}\n", index, format_frame(frames[index], kColumns - 9));
  }
  return text;
}

}  // namespace pinwatch::tool
