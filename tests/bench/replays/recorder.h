#ifndef PINWATCH_TESTS_BENCH_REPLAYS_RECORDER_H
#define PINWATCH_TESTS_BENCH_REPLAYS_RECORDER_H

#include <stddef.h>

/* Appends a line to the file that RECORD_TO names. capture.py says what the verbs mean. */
void record(char verb, const void* address, size_t bytes, size_t extra);

#endif
