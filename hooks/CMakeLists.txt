add_library(pinwatch_hooks OBJECT
  allocator_hooks.cpp calls.cpp effect.cpp mapping_hooks.cpp symbols.cpp syscall_hook.cpp)
