# These programs do not link pinwatch. Each runs under the preload, all its tests in one process.
function(preloaded_test name program)
  add_test(NAME ${name} COMMAND ${program})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "LD_PRELOAD=${sanitizer_runtime}:$<TARGET_FILE:pinwatch-preload>;${ARGN}" TIMEOUT 300)
endfunction()

test_program(ummunotify-test SOURCES adapters/ummunotify_test.cpp)
preloaded_test(adapters.ummunotify ummunotify-test)

add_library(pinning-verbs SHARED support/pinning_verbs.cpp ${PROJECT_SOURCE_DIR}/examples/loopback/io_uring.cpp)
set_target_properties(pinning-verbs PROPERTIES
  OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/pinning-verbs)
target_link_libraries(pinning-verbs PUBLIC examples::uring headers::verbs)
target_link_options(pinning-verbs PRIVATE LINKER:-Bsymbolic-functions)
test_program(verbs-preload-test SOURCES adapters/verbs_preload_test.cpp LIBRARIES pinning-verbs pinwatch_base)
preloaded_test(adapters.verbs verbs-preload-test)
