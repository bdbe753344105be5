// Why the hooks are trusted or not, for `pinwatch doctor`.
#pragma once

#include <cstdint>

#include "base/export.h"

namespace pinwatch {

enum class HookVerdict : uint8_t {
  kUntested,
  kTrusted,
  kValgrind,
  kCannotWrite,
  kCallNotSeen,
  kLeftWritable,
  kSanitizer,
};

// Only the tool of the same build calls this.
extern "C" PINWATCH_EXPORT HookVerdict pinwatch_private_hook_verdict();

}  // namespace pinwatch
