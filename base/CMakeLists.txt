add_library(pinwatch_base OBJECT arena.cpp descriptor.cpp mappings.cpp page_set.cpp threads.cpp)
