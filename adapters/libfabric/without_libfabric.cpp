// In place of monitor.cpp, for a build without the headers of libfabric.
#include <pinwatch/pinwatch.h>

#include <cerrno>

#include "base/export.h"

extern "C" PINWATCH_EXPORT int pinwatch_attach_libfabric() { return -ELIBACC; }
