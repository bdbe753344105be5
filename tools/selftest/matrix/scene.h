// One cell of the staleness matrix: some memory, and a way for it to lose its pages.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tools/selftest/cannot_run.h"
#include "tools/selftest/memory.h"

namespace pinwatch::selftest {

inline constexpr size_t kBufferBytes = std::max(64 * kKiB, 2 * kLargestPageSize);

struct Scene {
  // Registers the buffer, with pinwatch and with a plain cache.
  std::function<void(char* buffer)> use;
  // The same address again, now that it should have other pages.
  std::function<void(char* buffer)> use_again;
  // For races, on any thread. The first only acquires, and the second also checks what arrives.
  std::function<void(char* buffer)> acquire;
  std::function<void(char* buffer)> check;
};

struct Cell {
  std::string name;
  std::function<void(const Scene&)> play;
  bool raw = false;            // it makes the system call itself
  bool kernel_silent = false;  // userfaultfd has no event for it
  bool has_file = false;
  bool loses_pages = true;  // else it is here to show that it does no harm
  bool maps_again = false;  // the address comes back through libc's mmap
  // Without the module, such memory stays pinned only in a cache that has asked for that.
  bool others_can_discard = false;
  bool breaks_the_flags_promise = false;  // so it is played only with the default options
  bool is_sample = true;                  // the selftest plays the others only with --all
};

void add_system_call_cells(std::vector<Cell>& cells);
void add_unreported_cells(std::vector<Cell>& cells);
// `plugin` is the path of the library that is built from plugin.c.
void add_runtime_cells(std::vector<Cell>& cells, const std::string& plugin);

}  // namespace pinwatch::selftest
