// Warns at exit if the program opened an RDMA device and its libibverbs calls bypassed the preload.
#pragma once

namespace pinwatch::preload {

void note_that_verbs_are_seen();
void note_opened(const char* path);  // after any successful open

}  // namespace pinwatch::preload
