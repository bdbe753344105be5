add_library(pinwatch_hooks OBJECT
  calls.cpp code_writer.cpp glibc.cpp gpu_hooks.cpp mapped_object.cpp remap_in_pieces.cpp
  sites_${CMAKE_SYSTEM_PROCESSOR}.cpp stubs.cpp system_call.cpp)
# A thread may be cancelled inside a hooked ioctl, and must then unwind through these frames as it does through C.
target_compile_options(pinwatch_hooks PRIVATE -fno-exceptions)
# These read and write code that a sanitizer knows nothing of.
set_source_files_properties(code_writer.cpp system_call.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

# A project that has pinwatch as a subproject may ask for that sanitizer in its own flags.
get_directory_property(options COMPILE_OPTIONS)
string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
string(REGEX MATCH "-fsanitize=[a-z,]*thread" for_tsan "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}} ${options}")
target_compile_definitions(pinwatch_hooks PRIVATE PINWATCH_TSAN=$<BOOL:${for_tsan}>)
