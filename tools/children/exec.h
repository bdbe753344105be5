// libpinwatch-children.so, which only `pinwatch run` preloads. It names each program that a traced
// process starts, and that will not be traced. It changes no call.
#pragma once

namespace pinwatch::tool {

struct Start {
  const char* file;
  char* const* environment;
  bool searches = false;     // a name without a slash is looked for in PATH
  bool has_begun = false;    // the call has succeeded, perhaps in another folder
  bool resets_user = false;  // to the real one
};

// These leave errno alone. They may run in the child of a vfork or on a small stack, so they do not
// allocate or unwind.
void check_start(const Start& start);
// For a file that is relative to a descriptor, or is that descriptor's if its name is empty.
void check_start_at(int folder, const char* name, char* const* environment);

}  // namespace pinwatch::tool
