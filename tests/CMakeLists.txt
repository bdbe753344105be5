find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_package(PkgConfig REQUIRED)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing)
find_library(rapidcheck_library rapidcheck REQUIRED)
include(GoogleTest)

# The compiler must not reason away the allocations that tests make on purpose.
add_compile_options(-fno-builtin-malloc -fno-builtin-calloc -fno-builtin-realloc -fno-builtin-free)

function(test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
endfunction()

# Each test gets a process of its own.
function(register_tests name)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300 ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

function(python_test name script)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} -v)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT PINWATCH_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 600)
endfunction()

test_program(base-test
  SOURCES base/mappings_test.cpp base/structures_test.cpp
  LIBRARIES pinwatch_base ${rapidcheck_library})
register_tests(base-test)

test_program(kernel-test
  SOURCES kernel/assumptions_test.cpp ${PROJECT_SOURCE_DIR}/notifier/userfaultfd.cpp
  LIBRARIES pinwatch_base)
register_tests(kernel-test)

test_program(library-test
  SOURCES cache/bad_input_test.cpp cache/io_uring_test.cpp cache/lookup_test.cpp cache/odp_test.cpp
          cache/reclaim_test.cpp notifier/events_test.cpp notifier/ladder_test.cpp
  LIBRARIES pinwatch loopback)
register_tests(library-test)

add_executable(subject tool/subject.c)
target_compile_options(subject PRIVATE -g)
target_link_libraries(subject PRIVATE PkgConfig::liburing)
python_test(tool tool/test_run.py)
python_test(structure project/test_structure.py)

add_subdirectory(bench)
include(guest/Guest.cmake)
