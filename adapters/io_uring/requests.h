// Shows the sanitizer the requests that use fixed buffers.
#pragma once

#include <liburing.h>

namespace pinwatch::preload {

void before_submit(const io_uring& ring);
void forget_requests_of(const io_uring& ring);

}  // namespace pinwatch::preload
