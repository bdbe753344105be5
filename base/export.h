#pragma once

// Marks what a shared library of the project exports. Everything else is hidden.
#define PINWATCH_EXPORT __attribute__((visibility("default")))

// For the preload only, which is loaded with the program. libpinwatch.so uses
// base/containers/per_thread.h.
#define PINWATCH_THREAD_LOCAL __attribute__((tls_model("initial-exec"))) constinit thread_local

// Makes a string of its argument, after expanding that if it is a macro.
#define PINWATCH_QUOTE(text) PINWATCH_QUOTE_UNEXPANDED(text)
#define PINWATCH_QUOTE_UNEXPANDED(text) #text
