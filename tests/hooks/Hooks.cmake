add_library(caller MODULE hooks/caller.c)
# A sanitizer's runtime would stay in each namespace of dlmopen.
target_compile_options(caller PRIVATE -fno-sanitize=all)
target_link_options(caller PRIVATE -fno-sanitize=all)
add_library(patcher SHARED hooks/patcher.cpp)
add_executable(raw-allocator hooks/raw_allocator.cpp)
target_link_libraries(raw-allocator PRIVATE pinwatch)
target_link_options(raw-allocator PRIVATE LINKER:--section-start=.far_code=0x2000000)
set_target_properties(raw-allocator PROPERTIES ENABLE_EXPORTS ON)

test_program(hooks-test
  SOURCES hooks/installation_test.cpp hooks/patchers_test.cpp hooks/routes_test.cpp
  LIBRARIES patcher pinwatch pinwatch_base loopback)
set_source_files_properties(hooks/installation_test.cpp hooks/routes_test.cpp PROPERTIES
  COMPILE_DEFINITIONS "CALLER=\"$<TARGET_FILE:caller>\";RAW_ALLOCATOR=\"$<TARGET_FILE:raw-allocator>\"")
add_dependencies(hooks-test caller raw-allocator)
register_tests(hooks-test)

add_library(calls-back MODULE hooks/calls_back.c)
test_program(loader-test SOURCES hooks/loader_test.cpp LIBRARIES pinning-verbs pinwatch_base)
set_target_properties(loader-test PROPERTIES ENABLE_EXPORTS ON)
set_source_files_properties(hooks/loader_test.cpp PROPERTIES COMPILE_DEFINITIONS PLUGIN="$<TARGET_FILE:calls-back>")
add_dependencies(loader-test calls-back)
preloaded_test(Loader loader-test)

test_program(sites-test
  SOURCES hooks/sites_test.cpp ../hooks/code_writer.cpp ../hooks/sites_${CMAKE_SYSTEM_PROCESSOR}.cpp ../hooks/stubs.cpp
          ../hooks/system_call.cpp
  LIBRARIES pinwatch_base $<$<BOOL:${PINWATCH_CHECKS}>:pinwatch>)
target_compile_definitions(sites-test PRIVATE PINWATCH_TSAN=0)
register_tests(sites-test)
