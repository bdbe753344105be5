// Shows the trace a registration that has failed, with what can be learnt only in its process.
#pragma once

#include <sys/uio.h>

#include <span>

#include "base/export.h"
#include "trace/format.h"

namespace pinwatch::notifier {

struct FailedRegistration {
  trace::Kind kind;
  int error;  // a negative errno value
  bool is_for_writing;
  uint64_t max_keys = 0;  // of the card, if that is known
};

// It leaves errno alone. Of the call's buffers, the event has the first that cannot be pinned, or
// else the first.
PINWATCH_EXPORT void report(const FailedRegistration& failure, std::span<const iovec> buffers);

}  // namespace pinwatch::notifier
