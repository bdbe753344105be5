add_library(pinwatch_base OBJECT
  arena.cpp clock.cpp descriptor.cpp file_systems.cpp glibc_chunk.cpp huge_pages.cpp kernel_trials.cpp loader.cpp
  loader_lock.cpp mapping_probes.cpp mappings.cpp page_set.cpp threads.cpp userfaultfd.cpp)
set_source_files_properties(loader.cpp loader_lock.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
