/* A library with memory of its own, to be closed and opened again. */
__attribute__((visibility("default"))) char plugin_buffer[1 << 19];
