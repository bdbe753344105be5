// Shows the sanitizer the buffers that libfabric holds for a transfer.
#pragma once

#include <rdma/fabric.h>

#include "base/function_ref.h"

namespace pinwatch::preload {

// Calls `open`, which is fi_fabric, and follows what is opened from that fabric.
int open_and_follow(FunctionRef<int()> open, fid_fabric** fabric);

}  // namespace pinwatch::preload
