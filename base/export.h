#pragma once

// Marks what a shared library of the project exports. Everything else is hidden.
#define PINWATCH_EXPORT __attribute__((visibility("default")))

// The other TLS models allocate on a thread's first access, which a hook must not do.
#define PINWATCH_THREAD_LOCAL __attribute__((tls_model("initial-exec"))) constinit thread_local
