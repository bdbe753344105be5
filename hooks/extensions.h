// Where the preload's adapters extend the hooks. They set these before the program starts.
#pragma once

#include "base/export.h"
#include "base/function_ref.h"
#include "base/range.h"
#include "hooks/system_call.h"

namespace pinwatch::hooks {

// Makes the hooked call, and returns what the kernel does.
using Call = FunctionRef<long()>;

struct Extensions {
  // These two stand between the hook and the call.
  long (*ioctl)(const SystemCall& hooked, Call call) = nullptr;
  long (*io_uring_register)(const SystemCall& hooked, Call call) = nullptr;

  // The sanitizer's, which leave errno alone. The first comes before any call that takes pages
  // away. `cause` is of enum pinwatch_cause.
  void (*before_release)(Range pages, uint32_t cause) = nullptr;
  // In its place for munmap. It may take the pages away itself, and leave fresh ones there.
  void (*before_unmap)(Range pages) = nullptr;
};

PINWATCH_EXPORT extern Extensions extensions;

}  // namespace pinwatch::hooks
