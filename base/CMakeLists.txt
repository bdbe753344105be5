add_library(pinwatch_base OBJECT arena.cpp descriptor.cpp file_systems.cpp mapping_probes.cpp mappings.cpp page_set.cpp threads.cpp)
