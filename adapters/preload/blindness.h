// Notices a program whose libibverbs calls pass us by, and says so when it exits.
#pragma once

namespace pinwatch::preload {

void note_that_verbs_are_seen();

// After a path was opened.
void note_opened(const char* path);

}  // namespace pinwatch::preload
