/* Opens pinwatch, uses it, closes it while its threads run, and then unmaps watched memory. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <dlfcn.h>
#include <pinwatch/pinwatch.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(int argc, char** argv) {
  for (int round = 0; round < 3 && argc == 2; ++round) {
    void* library = dlopen(argv[1], RTLD_NOW);
    if (library == NULL) return 1;
    __typeof__(pinwatch_notifier_open)* open_notifier = NULL;
    __typeof__(pinwatch_watch)* watch = NULL;
    *(void**)&open_notifier = dlsym(library, "pinwatch_notifier_open");
    *(void**)&watch = dlsym(library, "pinwatch_watch");
    static pinwatch_notifier* notifiers[3];
    void* page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (open_notifier(&notifiers[round]) != 0 || watch(notifiers[round], page, 1, 1) != 0) return 2;
    if (dlclose(library) != 0 || munmap(page, 1) != 0) return 3;
  }
  return argc == 2 ? 0 : 4;
}
