// Pages that the allocator, the thread library and the loader take away.
#include <dlfcn.h>
#include <malloc.h>

#include "tools/selftest/matrix/scene.h"

namespace pinwatch::selftest {
namespace {

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Makes an allocator other than glibc's give back now what it would give back some time later.
bool purge() {
  if (auto* control = find<int(const char*, void*, size_t*, void*, size_t)>("mallctl")) {
    control("thread.tcache.flush", nullptr, nullptr, nullptr, 0);
    control("arena.4096.purge", nullptr, nullptr, nullptr, 0);
  } else if (auto* collect = find<void(bool)>("mi_collect")) {
    collect(true);
  } else if (auto* release = find<void()>("MallocExtension_ReleaseFreeMemory")) {
    release();
  } else {
    return false;
  }
  return true;
}

// A cell has a process to itself, so the blocks may leak.
// NOLINTBEGIN(clang-analyzer-unix.Malloc)
void allocate_over(uintptr_t buffer, size_t bytes) {
  for (int attempt = 0; attempt < 1000; ++attempt) {
    if (Range::clamped(address_of(std::malloc(bytes)), bytes)
            .contains(Range::clamped(buffer, kBufferBytes))) {
      return;
    }
  }
  // The allocator has moved on to other addresses, so the old one comes back by another route.
  const Range pages = Range::clamped(buffer, kBufferBytes).pages();
  if (!is_mapped(pages.pointer())) map_again(pages.pointer(), pages.size());
  must(mprotect(pages.pointer(), pages.size(), kReadWrite) == 0, "mprotect");
}

void reuse_block(const Scene& scene, size_t bytes, const std::function<void(void*)>& give_up) {
  // The bytes that arrive, and the small blocks that are allocated meanwhile, go here. Above the
  // block they would keep a heap from shrinking.
  std::free(std::malloc(1));  // glibc 2.43 allocates its cache at a thread's first free
  void* room = std::malloc(kBufferBytes + 32 * kKiB);
  void* block = std::malloc(bytes);
  std::free(room);
  const uintptr_t buffer = address_of(block) + bytes / 2;
  scene.use(pointer_to<char>(buffer));
  give_up(block);
  purge();
  allocate_over(buffer, bytes);
  scene.use_again(pointer_to<char>(buffer));
}

void keep_in_heap() {
  mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
  mallopt(M_TRIM_THRESHOLD, 128 * kKiB);
}

void shrink_heap(const Scene& scene) {
  keep_in_heap();
  reuse_block(scene, 4 * kMiB, std::free);
}

void trim_inside_heap(const Scene& scene) {
  keep_in_heap();
  reuse_block(scene, 4 * kMiB, [](void* block) {
    must(std::malloc(4 * kMiB) != nullptr, "malloc");  // keeps the block from being the top
    std::free(block);
    malloc_trim(0);
  });
}

void grow_by_realloc(const Scene& scene) {
  reuse_block(scene, 40 * kMiB, [](void* block) {
    const uintptr_t old = address_of(block);
    must(std::malloc(40 * kMiB) != nullptr, "malloc");  // keeps it from growing in place
    if (address_of(std::realloc(block, 400 * kMiB)) == old) {
      throw CannotRun("realloc did not move");
    }
  });
}

void shrink_by_realloc(const Scene& scene) {
  keep_in_heap();
  reuse_block(scene, 4 * kMiB,
              [](void* block) { must(std::realloc(block, 16) != nullptr, "realloc"); });
}
// NOLINTEND(clang-analyzer-unix.Malloc)

// An exception must not leave the thread.
void on_new_thread(const std::function<void()>& work) {
  std::exception_ptr error;
  std::thread([&] {
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
  }).join();
  if (error) std::rethrow_exception(error);
}

// glibc discards the stack of a thread that ends, and gives it to the next.
void end_thread(const Scene& scene) {
  for (const auto* use : {&scene.use, &scene.use_again}) {
    on_new_thread([use] {
      std::array<char, 3 * kBufferBytes> local{};
      (*use)(local.data());
    });
  }
}

void close_library(const Scene& scene, const std::string& plugin) {
  for (const auto* use : {&scene.use, &scene.use_again}) {
    void* library = dlopen(plugin.c_str(), RTLD_NOW);
    must(library != nullptr, "dlopen");
    (*use)(static_cast<char*>(dlsym(library, "plugin_buffer")) + kBufferBytes);
    dlclose(library);
  }
}

}  // namespace

void add_runtime_cells(std::vector<Cell>& cells, const std::string& plugin) {
  cells.insert(
      cells.end(),
      {{"free_of_a_large_block",
        [](const Scene& scene) { reuse_block(scene, 40 * kMiB, std::free); }},
       {"realloc_that_moves", grow_by_realloc},
       {"realloc_that_shrinks", shrink_by_realloc},
       {"malloc_trim", trim_inside_heap},
       {"heap_shrinks", shrink_heap},
       {"arena_shrinks", [](const Scene& scene) { on_new_thread([&] { shrink_heap(scene); }); }},
       {"thread_ends", end_thread},
       {"dlclose", [plugin](const Scene& scene) { close_library(scene, plugin); }}});
}

}  // namespace pinwatch::selftest
