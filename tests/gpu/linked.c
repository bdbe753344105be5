// A plug-in that links the driver. call_linked() calls a function of it by name.
#include <stdint.h>
#include <string.h>

#define FUNCTIONS(each)                                                                  \
  each(cuMemFree_v2) each(cuMemFreeAsync) each(cuMemFreeAsync_ptsz) each(cuMemFreeHost)  \
      each(cuMemUnmap) each(cuIpcCloseMemHandle) each(cuCtxDestroy_v2) each(cuCtxDetach) \
          each(cuDevicePrimaryCtxReset) each(cuDevicePrimaryCtxReset_v2)                 \
              each(cuDevicePrimaryCtxRelease) each(cuDevicePrimaryCtxRelease_v2)         \
                  each(cuModuleUnload) each(cuLibraryUnload) each(cuMemPoolTrimTo)       \
                      each(cuMemPoolDestroy) each(cuDeviceGraphMemTrim)

#define DECLARE(function) int function(uint64_t, uint64_t);
FUNCTIONS(DECLARE)

#define CALL(function) \
  if (strcmp(name, #function) == 0) return function(first, second);

int call_linked(const char* name, uint64_t first, uint64_t second) {
  FUNCTIONS(CALL)
  return -1;
}
