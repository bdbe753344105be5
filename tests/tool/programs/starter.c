/* starter WAY keep|clear: starts "echo a b" in that way, with or without its own environment. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char* way;
static int is(const char* name) { return strcmp(way, name) == 0; }

static char* words[] = {"echo", "a", "b", NULL};

static void* spawn(void* child) {
  posix_spawnp(child, "echo", NULL, NULL, words, environ);
  return NULL;
}

static void spawn_from_a_small_stack(pid_t* child) {
  pthread_attr_t small;
  pthread_t thread;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, (size_t)PTHREAD_STACK_MIN);
  if (pthread_create(&thread, &small, spawn, child) == 0) pthread_join(thread, NULL);
}

/* NOLINTBEGIN(cert-env33-c, clang-analyzer-security.insecureAPI.vfork): those are under test */
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  way = argv[1];
  char* only_path[] = {"PATH=/nowhere::/usr/bin:/bin", NULL};
  if (strcmp(argv[2], "clear") == 0) environ = only_path;
  pid_t child = 0;
  if (is("execve")) execve("/bin/echo", words, environ);
  if (is("execv")) execv("/bin/echo", words);
  if (is("execvp")) execvp("echo", words);
  if (is("execvpe")) execvpe("echo", words, environ);
  if (is("execl")) execl("/bin/echo", "echo", "a", "b", NULL);
  if (is("execlp")) execlp("echo", "echo", "a", "b", NULL);
  if (is("execle")) execle("/bin/echo", "echo", "a", "b", NULL, environ);
  if (is("fexecve")) fexecve(open("/bin/echo", O_RDONLY), words, environ);
  if (is("posix_spawn")) posix_spawn(&child, "/bin/echo", NULL, NULL, words, environ);
  if (is("posix_spawnp")) spawn(&child);
  if (is("small_stack")) spawn_from_a_small_stack(&child);
#if __GLIBC_PREREQ(2, 34)
  if (is("execveat")) execveat(open("/bin", O_PATH), "echo", words, environ, 0);
#else
  if (is("execveat")) execve("/bin/echo", words, environ);
#endif
  if (is("system")) return system("echo a b");
  if (is("popen")) return pclose(popen("echo a b", "w"));
  if (is("vfork") && (child = vfork()) == 0) {
    execve("/bin/echo", words, environ);
    _exit(1);
  }
  if (is("missing")) return execvp("no such program", words) + 1;
  return waitpid(child, NULL, 0) < 0;
}
/* NOLINTEND(cert-env33-c, clang-analyzer-security.insecureAPI.vfork) */
