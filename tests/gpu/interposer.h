#pragma once

// How often a function of the driver that gives up memory was called through a pointer from dlsym
// or cuGetProcAddress. The name has no suffix: "cuMemFree".
extern "C" [[gnu::visibility("default")]] int intercepted_calls(const char* name);
