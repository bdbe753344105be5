add_library(pinwatch_hooks OBJECT
  allocator_hooks.cpp calls.cpp dlsym_hook.cpp loaded_object.cpp
  mapping_hooks.cpp rebinding.cpp search_order.cpp self_test.cpp symbols.cpp syscall_hook.cpp thread_hooks.cpp)
# The preload uses those of libpinwatch.so.
add_library(pinwatch_gpu_hooks OBJECT gpu_hooks.cpp gpu_rebinding.cpp)
target_compile_options(pinwatch_gpu_hooks PRIVATE -fno-plt)

set_source_files_properties(dlsym_hook.cpp loaded_object.cpp search_order.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-foptimize-sibling-calls;-fno-sanitize=all")
target_link_options(pinwatch_hooks INTERFACE $<$<BOOL:${PINWATCH_CHECKS}>:LINKER:--wrap=malloc$<COMMA>--wrap=_Znwm>)
