#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace pinwatch {

struct Character {
  size_t length = 0;  // 0 if the bytes are not UTF-8
  uint32_t point = 0;
};

// The text must not be empty.
constexpr Character first_character(std::string_view text) {
  const auto byte = [&](size_t index) { return static_cast<unsigned char>(text[index]); };
  const auto length = static_cast<size_t>(std::countl_one(byte(0)));
  if (length == 0) return {1, byte(0)};
  if (length == 1 || length > std::min<size_t>(4, text.size())) return {};
  uint32_t point = byte(0) & (0x7fU >> length);
  for (size_t index = 1; index < length; ++index) {
    if (byte(index) >> 6 != 2) return {};
    point = point << 6 | (byte(index) & 0x3fU);
  }
  constexpr std::array<uint32_t, 3> kLeast{0x80, 0x800, 0x10000};
  const bool is_surrogate = point >> 11 == 0x1b;
  return point >= kLeast[length - 2] && point <= 0x10ffff && !is_surrogate
             ? Character{length, point}
             : Character{};
}

}  // namespace pinwatch
