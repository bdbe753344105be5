// Text for people. Names and paths come from the traced program, so none of it is trusted.
#pragma once

#include <cstdio>
#include <span>
#include <string>
#include <string_view>

#include "tools/analysis/event.h"

namespace pinwatch::tool {

inline constexpr size_t kColumns = 100;

// Control characters, those that reorder text and bytes that are not UTF-8 become escapes.
std::string printable(std::string_view text);

// These three take printable text. The first two put "..." where they cut it.
std::string keep_start(std::string_view text, size_t columns);
std::string keep_end(std::string_view text, size_t columns);
// Each line ends with a newline, and all but the first start with `indent`.
std::string wrapped(std::string_view text, std::string_view indent);

enum class Colour : uint8_t { kRed = 31, kYellow = 33, kCyan = 36 };
// Adds the colour only if the stream is a terminal and NO_COLOR is not set.
std::string coloured(std::string_view text, Colour colour, FILE* stream);

// Writes "pinwatch: " and a sentence to stderr.
void say(std::string_view sentence);

// Writes the text in one piece, because the traced program writes to the same stream.
void put(FILE* stream, std::string_view text);
void flush_stdout();
// Flushes stdout. Says so if there was no room for what went there or to stderr, and returns
// whether there was.
bool finish_standard_streams();

std::string counted(uint64_t count, std::string_view noun);
std::string format_bytes(uint64_t bytes);
std::string format_time(int64_t nanoseconds);
std::string format_range(Range range);
std::string format_date(int64_t nanoseconds_since_1970);
// Such as "rank 2" or "ranks 0-3, 7", of numbers that rise. Empty for none.
std::string format_ranks(std::span<const int> ranks);
// Without its result type, parameters and template arguments, which can run to hundreds of
// characters.
std::string short_name(std::string_view function);
// The file and line, or else the module and offset.
std::string place_of(const Frame& frame);
std::string format_frame(const Frame& frame, size_t columns);
std::string format_stack(std::span<const Frame> frames, size_t most = SIZE_MAX);

}  // namespace pinwatch::tool
