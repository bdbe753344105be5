#ifndef PINWATCH_TESTS_BENCH_EMPTY_LIBRARY_H
#define PINWATCH_TESTS_BENCH_EMPTY_LIBRARY_H

#include <pinwatch/pinwatch.h>

#ifdef __cplusplus
extern "C" {
#endif

PINWATCH_DIRECT int empty_acquire(void* cache, void* address, size_t length, unsigned access,
                                  void** lease);

#ifdef __cplusplus
}
#endif
#endif
