// libpinwatch-children.so, which only `pinwatch run` preloads. It names each program that a traced
// process is about to start, and that will not be traced. It changes no call.
#pragma once

namespace pinwatch::tool {

// These leave errno alone and do not allocate, since they may run in the child of a vfork.
void before_exec(const char* path, char* const* environment);
// For a name that is looked for in PATH.
void before_exec_by_search(const char* name, char* const* environment);

}  // namespace pinwatch::tool
