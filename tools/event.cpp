#include "tools/event.h"

#include <pinwatch/pinwatch.h>

namespace pinwatch::tool {

std::string_view cause_name(uint32_t cause) {
  switch (cause) {
    case PINWATCH_UNMAPPED:
      return "unmapped";
    case PINWATCH_REPLACED:
      return "replaced";
    case PINWATCH_DISCARDED:
      return "discarded";
    case PINWATCH_MOVED:
      return "moved";
    case PINWATCH_FREED:
      return "freed";
    case PINWATCH_REQUESTED:
      return "requested";
    default:
      return "unknown";
  }
}

std::string_view source_name(uint32_t source) {
  switch (source) {
    case PINWATCH_FROM_HOOK:
      return "hook";
    case PINWATCH_FROM_KERNEL:
      return "kernel";
    case PINWATCH_FROM_CALLER:
      return "caller";
    default:
      return "unknown";
  }
}

std::string_view kind_name(trace::Kind kind) {
  switch (kind) {
    case trace::Kind::kWatch:
      return "watch";
    case trace::Kind::kPinned:
      return "pinned";
    case trace::Kind::kOdp:
      return "odp";
    case trace::Kind::kVerbs:
      return "verbs";
    case trace::Kind::kIoUring:
      return "io_uring";
    case trace::Kind::kGrant:
      return "grant";
  }
  return "unknown";
}

}  // namespace pinwatch::tool
