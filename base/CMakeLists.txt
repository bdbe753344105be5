add_library(pinwatch_base OBJECT
  arena.cpp clock.cpp descriptor.cpp file_systems.cpp huge_pages.cpp kernel_trials.cpp loaded_object.cpp loader.cpp
  loader_lock.cpp mapping_probes.cpp mappings.cpp search_order.cpp threads.cpp userfaultfd.cpp)
set_source_files_properties(loaded_object.cpp loader.cpp loader_lock.cpp search_order.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-sanitize=all")
