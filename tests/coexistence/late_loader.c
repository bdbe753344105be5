/* Takes the pthread keys whose values glibc does not allocate, and only then opens pinwatch. None
 * of its threads may get a heap as it ends. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <dlfcn.h>
#include <malloc.h>
#include <pinwatch/pinwatch.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char** argv) {
  pthread_key_t key = 0;
  while (key < 32) {
    if (pthread_key_create(&key, NULL) != 0) return 1;
  }
  void* library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (library == NULL) return 2;
  __typeof__(pinwatch_notifier_open)* open_notifier = NULL;
  __typeof__(pinwatch_notifier_close)* close_notifier = NULL;
  *(void**)&open_notifier = dlsym(library, "pinwatch_notifier_open");
  *(void**)&close_notifier = dlsym(library, "pinwatch_notifier_close");
  pinwatch_notifier* notifier = NULL;
  if (open_notifier(&notifier) != 0) return 3;
  close_notifier(notifier);

  static char heaps[1 << 16];
  FILE* stream = fmemopen(heaps, sizeof(heaps) - 1, "w");
  if (stream == NULL || malloc_info(0, stream) != 0 || fclose(stream) != 0) return 4;
  return strstr(heaps, "<heap nr=\"1\">") == NULL ? 0 : 5;
}
