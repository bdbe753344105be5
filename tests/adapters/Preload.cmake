# These programs do not link pinwatch. Each runs under the preload, all its tests in one process.
function(preloaded_test name program)
  add_test(NAME ${name} COMMAND ${program})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "LD_PRELOAD=${sanitizer_runtime}:$<TARGET_FILE:pinwatch-preload>;${ARGN}" TIMEOUT 300)
endfunction()

test_program(ummunotify-test SOURCES adapters/ummunotify_test.cpp)
preloaded_test(adapters.ummunotify ummunotify-test LD_PRELOAD=${sanitizer_runtime}:$<TARGET_FILE:pinwatch-ummunotify>)

add_library(pinning-verbs SHARED support/pinning_verbs.cpp support/strict_windows.cpp
            ${PROJECT_SOURCE_DIR}/examples/loopback/io_uring.cpp)
set_target_properties(pinning-verbs PROPERTIES
  OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/pinning-verbs)
target_link_libraries(pinning-verbs PUBLIC examples::uring headers::verbs)
target_link_options(pinning-verbs PRIVATE LINKER:-Bsymbolic-functions)
test_program(verbs-preload-test SOURCES adapters/verbs_preload_test.cpp LIBRARIES pinning-verbs pinwatch_base)
preloaded_test(adapters.verbs verbs-preload-test)

add_library(on-pinning-verbs OBJECT generated/on_pinning_verbs.cpp ${PROJECT_SOURCE_DIR}/examples/loopback/link.cpp)
target_link_libraries(on-pinning-verbs PUBLIC pinning-verbs)
add_library(windows-tests OBJECT adapters/windows_test.cpp)
target_link_libraries(windows-tests PRIVATE GTest::gtest headers::verbs headers::uring)
target_compile_options(windows-tests PRIVATE ${test_options})
test_program(windows-test SOURCES adapters/strict_windows_test.cpp LIBRARIES windows-tests on-pinning-verbs)
preloaded_test(adapters.windows windows-test)

# A simulated libibverbs and its provider, under the system's names and under those of a wheel.
function(verbs_copy_library target type source name)
  add_library(${target} ${type} adapters/copies/${source}.cpp)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/copies)
  target_compile_options(${target} PRIVATE -O2)  # for the tail calls
  target_link_libraries(${target} PRIVATE ${ARGN})
endfunction()
foreach(tag "" -1de1263b)
  verbs_copy_library(copy-verbs${tag} SHARED verbs ibverbs${tag})
  verbs_copy_library(copy-provider${tag} SHARED provider mlx5${tag} copy-verbs${tag})
  verbs_copy_library(copy-user${tag} MODULE user user${tag} copy-provider${tag} copy-verbs${tag})
  set_target_properties(copy-verbs${tag} copy-provider${tag} PROPERTIES SOVERSION 1)
  target_link_options(copy-verbs${tag} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/libpinwatch-preload.map)
endforeach()
verbs_copy_library(copy-second-user MODULE user second-user copy-provider copy-verbs)
verbs_copy_library(copy-wrapper MODULE wrapper wrapper)
test_program(verbs-copies-test SOURCES adapters/copies/copies_test.cpp)
add_dependencies(verbs-copies-test copy-user copy-user-1de1263b copy-second-user copy-wrapper)
set_target_properties(verbs-copies-test PROPERTIES ENABLE_EXPORTS ON)
set_source_files_properties(adapters/copies/copies_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "PLUGIN=\"$<TARGET_FILE:copy-user>\";SECOND_PLUGIN=\"$<TARGET_FILE:copy-second-user>\";WHEEL=\"$<TARGET_FILE:copy-user-1de1263b>\"")
preloaded_test(adapters.verbs.copies verbs-copies-test GTEST_FILTER=-Wrapped.*)
preloaded_test(adapters.verbs.wrapper_in_front verbs-copies-test GTEST_FILTER=Wrapped.*
  LD_PRELOAD=${sanitizer_runtime}:$<TARGET_FILE:copy-wrapper>:$<TARGET_FILE:pinwatch-preload>)
preloaded_test(adapters.verbs.wrapper_behind verbs-copies-test GTEST_FILTER=Wrapped.*
  LD_PRELOAD=${sanitizer_runtime}:$<TARGET_FILE:pinwatch-preload>:$<TARGET_FILE:copy-wrapper>)
