// Reads a text file that users give us.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tools/failure.h"

namespace pinwatch::tool {

// Says what is wrong with the line, as in "it is too long".
using BadLine = std::invalid_argument;

// So many bytes after each line may be read.
inline constexpr size_t kBytesAfterLine = 64;

// Gives `take` each line that is not blank, with its newline if it has one, and its number. "-" is
// standard input. A BadLine becomes a Failure with this status, which names the file and the line.
// `progress` is told how many more bytes have been read.
void for_each_line(const std::string& path, ExitStatus status,
                   const std::function<void(std::string_view line, uint64_t number)>& take,
                   const std::function<void(size_t bytes)>& progress = nullptr);

}  // namespace pinwatch::tool
