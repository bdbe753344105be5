/* Linked into a program, or preloaded. With PRINT_REGISTRATIONS set it prints the count at exit. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include "tests/guest/kernel_registrations.h"

#include <dlfcn.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRegisterMethod = 5 };

static atomic_long registrations;

long kernel_registrations(void) { return registrations; }

/* libibverbs sends either a method of its own, or the older command wrapped in one. */
static int registers(const struct ib_uverbs_ioctl_hdr* request) {
  if (request->object_id == UVERBS_OBJECT_MR) return request->method_id == kRegisterMethod;
  int found = 0;
  for (int index = 0; index < request->num_attrs; ++index) {
    found |= request->attrs[index].attr_id == UVERBS_ATTR_WRITE_CMD &&
             request->attrs[index].data == IB_USER_VERBS_CMD_REG_MR;
  }
  return found && request->object_id == UVERBS_OBJECT_DEVICE &&
         request->method_id == UVERBS_METHOD_INVOKE_WRITE;
}

/* Counts below every cache. */
int ioctl(int descriptor, unsigned long request, ...) {
  static int (*next)(int, unsigned long, void*);
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (next == NULL) *(void**)&next = dlsym(RTLD_NEXT, "ioctl");
  const int counts = (unsigned)request == (unsigned)RDMA_VERBS_IOCTL && registers(argument);
  const int result = next(descriptor, request, argument);
  if (counts && result == 0) ++registrations;
  return result;
}

__attribute__((destructor)) static void print_count(void) {
  if (getenv("PRINT_REGISTRATIONS") != NULL) {
    printf("kernel registrations: %ld\n", kernel_registrations());
  }
}
