find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_library(rapidcheck_library rapidcheck REQUIRED)
find_path(rapidcheck_INCLUDE_DIR rapidcheck.h REQUIRED)
include_directories(SYSTEM ${rapidcheck_INCLUDE_DIR})
if(NOT TARGET loopback-verbs OR NOT TARGET loopback-io_uring)
  message(FATAL_ERROR "The tests need libibverbs and liburing")
endif()
link_libraries(headers::verbs)
include(GoogleTest)

# The compiler must not reason away the allocations that tests make on purpose.
add_compile_options(-fno-builtin-malloc -fno-builtin-calloc -fno-builtin-realloc -fno-builtin-free)

# A sanitizer's runtime insists on being loaded first.
if(PINWATCH_SANITIZE MATCHES "(a)ddress|(t)hread")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${CMAKE_MATCH_1}${CMAKE_MATCH_2}san.so
                  OUTPUT_VARIABLE sanitizer_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

# GoogleTest's macros take several times as long to compile with more.
set(test_options -Og -g1)

# This saves CI some minutes. The builds for other platforms do without it.
if(NOT PINWATCH_QUICK_TESTS AND NOT CMAKE_CROSSCOMPILING)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_executable(test-headers ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  target_link_libraries(test-headers PRIVATE GTest::gtest_main)
  target_compile_options(test-headers PRIVATE ${test_options})
  target_precompile_headers(test-headers PRIVATE
    <gtest/gtest.h> <algorithm> <filesystem> <fstream> <functional> <future> <mutex> <random> <thread>)
endif()

function(test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  target_compile_options(${name} PRIVATE ${test_options})
  if(TARGET test-headers)
    target_precompile_headers(${name} REUSE_FROM test-headers)
  endif()
endfunction()

# Each test gets a process of its own.
function(register_tests name)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       ${ARGN} PROPERTIES TIMEOUT 300 ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

# Further arguments name the tests of the script to run.
function(python_test name script)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} -v ${ARGN})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT PINWATCH_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 1200 SKIP_RETURN_CODE 77)
endfunction()

test_program(base-test
  SOURCES base/mapping_probes_test.cpp base/mappings_test.cpp base/structures_test.cpp
          base/threads_test.cpp
  LIBRARIES pinwatch_base ${rapidcheck_library})
register_tests(base-test)

test_program(kernel-test
  SOURCES kernel/assumptions_test.cpp
  LIBRARIES pinwatch_base)
register_tests(kernel-test)

# The layers below the hooks, linked in, so that their private classes can be tested alone.
test_program(internal-test
  SOURCES cache/parts_test.cpp engines/failed_requests_test.cpp notifier/fake_source_test.cpp
          notifier/decide_mode_test.cpp ../adapters/libfabric/without_libfabric.cpp
  LIBRARIES pinwatch_base pinwatch_trace pinwatch_runtime pinwatch_notifier pinwatch_cache loopback)
register_tests(internal-test)

if(PINWATCH_CHECKS)
  test_program(checks-test SOURCES base/checks_test.cpp LIBRARIES pinwatch)
  pinwatch_check_allocations(checks-test)
  set_target_properties(checks-test PROPERTIES CXX_VISIBILITY_PRESET default)  # or the linker refuses the wrappers
  register_tests(checks-test)
else()
  add_library(checks-test OBJECT EXCLUDE_FROM_ALL base/checks_test.cpp ../base/checked_allocation.cpp ../base/checks.cpp)  # for clang-tidy
endif()

add_library(plugin MODULE ../tools/selftest/matrix/plugin.c)
test_program(library-test
  SOURCES cache/bad_input_test.cpp cache/cxx_header_test.cpp
          cache/in_flight_test.cpp cache/io_uring_test.cpp cache/lookup_test.cpp cache/odp_test.cpp
          cache/reclaim_test.cpp cache/shared_memory_test.cpp
          coexistence/behaviour_test.cpp model/properties_test.cpp
          notifier/events_test.cpp notifier/heaps_test.cpp notifier/known_mappings_test.cpp
          notifier/modes_test.cpp
  LIBRARIES pinwatch pinwatch_base loopback ${rapidcheck_library})
add_dependencies(library-test plugin)
register_tests(library-test)

test_program(engines-test
  SOURCES engines/background_test.cpp engines/chunks_test.cpp engines/domains_test.cpp engines/one_path_test.cpp
  LIBRARIES pinwatch pinwatch_base loopback)
register_tests(engines-test)

test_program(transports-test
  SOURCES transports/no_hooks_test.cpp transports/progress_test.cpp transports/questions_test.cpp
          transports/while_leased_test.cpp
  LIBRARIES pinwatch pinwatch_base loopback)
register_tests(transports-test)

test_program(harmless-test
  SOURCES no_harm/cards_test.cpp no_harm/costs_test.cpp no_harm/footprint_test.cpp no_harm/growth_test.cpp no_harm/mappings_test.cpp
          no_harm/pieces_test.cpp no_harm/threads_test.cpp cache/huge_pages_test.cpp
  LIBRARIES pinwatch pinwatch_base loopback headers::fabric)
register_tests(harmless-test)

test_program(clock-test SOURCES no_harm/clock_test.cpp LIBRARIES pinwatch)
register_tests(clock-test)

test_program(platforms-test
  SOURCES platforms/differences_test.cpp platforms/older_kernels_test.cpp LIBRARIES pinwatch pinwatch_base)
register_tests(platforms-test)

# tests/guest runs those that need a real device.
test_program(grants-test
  SOURCES grants/covering_test.cpp grants/errors_test.cpp grants/fence_test.cpp grants/pool_test.cpp
          grants/quarantine_test.cpp grants/soft_roce.cpp grants/strict_device.cpp
  LIBRARIES pinwatch pinwatch_base loopback)
register_tests(grants-test TEST_FILTER -SoftRoce*)

test_program(hardship-test
  SOURCES faults/faults_test.cpp races/fork_test.cpp races/interruptions_test.cpp
  LIBRARIES pinwatch loopback)
register_tests(hardship-test TEST_FILTER -PartsUnderMimalloc.*)

add_executable(soak races/soak.cpp)
target_link_libraries(soak PRIVATE pinwatch loopback GTest::gtest)
# The allocators are preloaded by name. Where one is missing, its tests say that they were skipped.
function(test_in_environment name environment)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 SKIP_REGULAR_EXPRESSION "cannot be preloaded" TIMEOUT 300)
endfunction()

function(soak_test name seed environment)
  test_in_environment(soak.${name} "${environment}" soak 3 ${seed})
endfunction()
soak_test(glibc 1 PINWATCH_SOURCES=both)
soak_test(aligned 2 PINWATCH_SOURCES=both)
soak_test(strict 3 PINWATCH_STRICT=1)
soak_test(kernel 5 PINWATCH_SOURCES=kernel)

include(adapters/Preload.cmake)
include(gpu/Gpu.cmake)

# The rest brings an allocator or a runtime of its own, or needs the hooks.
if(PINWATCH_SANITIZE MATCHES "address|thread")
  return()
endif()

set(jemalloc_library libjemalloc.so.2)
set(mimalloc_library libmimalloc.so.2)
find_library(mimalloc_3 libmimalloc.so.3)
if(mimalloc_3)
  set(mimalloc_library libmimalloc.so.3)
endif()
function(test_under allocator name filter)
  # fork copies all of a huge page that any registration has pinned a part of.
  test_in_environment(${name} "LD_PRELOAD=${${allocator}_library};MIMALLOC_ALLOW_THP=0" hardship-test --gtest_filter=${filter})
endfunction()
test_under(jemalloc ChildsHeapAroundASmallBuffer.jemalloc ChildsHeapAround*)
test_under(mimalloc ChildsHeapAroundASmallBuffer.mimalloc ChildsHeapAround*)
test_under(mimalloc PartsUnderMimalloc PartsUnderMimalloc.*)
set_tests_properties(PartsUnderMimalloc PROPERTIES FAIL_REGULAR_EXPRESSION "not loaded")

soak_test(hooks 4 PINWATCH_SOURCES=hooks)
soak_test(mimalloc 7 "LD_PRELOAD=${mimalloc_library};MIMALLOC_DECOMMIT_DELAY=0")
soak_test(tcmalloc 8 "LD_PRELOAD=libtcmalloc_minimal.so.4;TCMALLOC_RELEASE_RATE=1000")
soak_test(jemalloc 6 "LD_PRELOAD=${jemalloc_library};MALLOC_CONF=dirty_decay_ms:0")
soak_test(old_kernel 9 SOAK_WITHOUT_MAPPING_QUERIES=1)

test_program(purging-test SOURCES no_harm/purging_test.cpp LIBRARIES pinwatch loopback)
test_in_environment(Purging "LD_PRELOAD=${jemalloc_library};MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0" purging-test)

if(NOT PINWATCH_SANITIZE)
  add_library(archive-plugin OBJECT transports/archive_plugin.cpp)
  # No plugin with a unique symbol could be unloaded.
  target_compile_options(archive-plugin PRIVATE ${test_options} $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
  foreach(plugin first-plugin second-plugin)
    add_library(${plugin} MODULE $<TARGET_OBJECTS:archive-plugin>)
    target_link_libraries(${plugin} PRIVATE pinwatch::static loopback-io_uring)
    target_link_options(${plugin} PRIVATE LINKER:--no-undefined)
  endforeach()
  test_program(archive-test SOURCES transports/archive_test.cpp LIBRARIES examples::uring)
  set_source_files_properties(transports/archive_test.cpp PROPERTIES
    COMPILE_DEFINITIONS [[FIRST_PLUGIN="$<TARGET_FILE:first-plugin>";SECOND_PLUGIN="$<TARGET_FILE:second-plugin>"]])
  add_dependencies(archive-test first-plugin second-plugin)
  register_tests(archive-test)
endif()

add_library(busy MODULE coexistence/busy.c)
target_link_libraries(busy PRIVATE pinwatch)
add_library(early MODULE coexistence/early.c)
add_executable(user coexistence/user.c)
target_link_libraries(user PRIVATE pinwatch)
add_executable(loader coexistence/loader.c)
add_test(NAME Behaviour.TheLibraryMayBeClosed COMMAND loader $<TARGET_FILE:pinwatch>)
add_executable(late-loader coexistence/late_loader.c)
add_test(NAME Footprint.OurThreadsEndWithoutAHeapIfLoadedAfterManyPthreadKeys
  COMMAND late-loader $<TARGET_FILE:pinwatch>)

# See host.cpp. The libraries are linked although it calls none of them.
function(host_program name)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/tests/host.cpp)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE LINKER:--no-as-needed)
endfunction()

host_program(host)
host_program(host-linked pinwatch)

include(staleness/Matrix.cmake)
include(hooks/Hooks.cmake)
include(generated/Generated.cmake)

add_executable(subject tool/subject.c)
target_compile_options(subject PRIVATE -g)
target_link_libraries(subject PRIVATE examples::uring)
add_executable(live tool/live.cpp)
target_compile_options(live PRIVATE -g)
target_link_libraries(live PRIVATE pinwatch GTest::gtest)
add_executable(engine tool/engine.cpp)
target_compile_options(engine PRIVATE -Og -g1)
target_link_libraries(engine PRIVATE pinwatch GTest::gtest)
add_executable(without tool/without.cpp)
target_link_libraries(without PRIVATE GTest::gtest)
add_executable(slow tool/slow.cpp)
target_compile_options(slow PRIVATE -g)
target_link_libraries(slow PRIVATE pinwatch)
add_executable(pools-and-hits tool/programs/pools_and_hits.cpp)
target_link_libraries(pools-and-hits PRIVATE pinning-verbs)
add_executable(beside-the-loader tool/programs/beside_the_loader.cpp)
target_link_libraries(beside-the-loader PRIVATE pinning-verbs)
add_executable(starter tool/programs/starter.c)
target_link_libraries(starter PRIVATE pthread)
add_executable(failing tool/programs/failing.cpp)
target_compile_options(failing PRIVATE -g -O0)
target_link_libraries(failing PRIVATE pinwatch pinning-verbs examples::uring)
foreach(name run findings report jobs live slow doctor engines failed coverage troubleshooting)
  python_test(tool.${name} tool/test_${name}.py)
endforeach()
include(sanitizer/Sanitizer.cmake)
add_library(bare-user OBJECT EXCLUDE_FROM_ALL platforms/bare_user.c)  # for clang-tidy; platforms/bare builds it
add_library(parts-that-are-off OBJECT EXCLUDE_FROM_ALL  # for clang-tidy
  ../adapters/libfabric/without_libfabric.cpp ../cache/backends/without_libfabric.cpp
  ../cache/backends/without_verbs.cpp ../grants/without_verbs.cpp)
add_library(fuzz-trace OBJECT EXCLUDE_FROM_ALL tool/fuzz_trace.cpp)  # for clang-tidy; scripts/fuzz builds it

add_test(NAME examples.own_cache COMMAND own-cache)
set_tests_properties(examples.own_cache PROPERTIES PASS_REGULAR_EXPRESSION "12 messages, 3 registrations, 0 wrong")

# The guest runs these two.
if(NOT PINWATCH_SANITIZE)
  test_program(verbs-test SOURCES guest/verbs_test.cpp ${device_trial_sources} LIBRARIES pinwatch pinwatch_base loopback)
  test_program(preload-test SOURCES guest/preload_test.cpp LIBRARIES loopback pinwatch_base)
endif()

# The rest needs middleware of a known version, other runtimes or a guest.
if(PINWATCH_QUICK_TESTS)
  return()
endif()

pkg_check_modules(ucs REQUIRED IMPORTED_TARGET ucx-ucs)
include(adapters/Adapters.cmake)
include(hooks/Middleware.cmake)

test_program(libfabric-test SOURCES engines/libfabric_test.cpp LIBRARIES pinwatch PkgConfig::libfabric)
register_tests(libfabric-test)
file(CONFIGURE OUTPUT cxi_plugin.c CONTENT "char calls;\n")
add_library(cxi-fi MODULE ${CMAKE_CURRENT_BINARY_DIR}/cxi_plugin.c)
set_target_properties(cxi-fi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
test_program(providers-test
  SOURCES engines/providers_test.cpp support/idle_verbs.cpp
  LIBRARIES pinwatch PkgConfig::libfabric)
add_dependencies(providers-test cxi-fi)
set_target_properties(providers-test PROPERTIES ENABLE_EXPORTS ON)
set_source_files_properties(engines/providers_test.cpp PROPERTIES
  COMPILE_DEFINITIONS CXI_PLUGIN="$<TARGET_FILE:cxi-fi>")
register_tests(providers-test)

# The rest measures the libraries, or checks them as they are released.
if(PINWATCH_SANITIZE OR PINWATCH_CHECKS)
  return()
endif()

test_program(scale-test SOURCES coexistence/scale_test.cpp LIBRARIES pinwatch)
register_tests(scale-test)
python_test(tool.million-events tool/test_million_events.py)
# Debian's Selenium is for Debian's Python.
add_test(NAME tool.page COMMAND /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/tool/test_page.py -v)
set_tests_properties(tool.page PROPERTIES ENVIRONMENT PINWATCH_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 300 SKIP_RETURN_CODE 77)
python_test(grid hooks/test_grid.py)
add_executable(left-open coexistence/left_open.cpp)
target_link_libraries(left-open PRIVATE on-pinning-verbs pinwatch)
python_test(programs coexistence/test_programs.py)
python_test(neighbours coexistence/test_neighbours.py)
python_test(spin model/test_spin.py)
set_tests_properties(spin PROPERTIES COST 1)  # it is long, so ctest starts it early
python_test(released-headers project/test_released_headers.py)
python_test(packaging.deb packaging/test_packaging.py Installed.test_from_the_deb)
python_test(packaging.fetchcontent packaging/test_packaging.py Installed.test_by_fetchcontent)
set_tests_properties(packaging.fetchcontent PROPERTIES LABELS wide)
python_test(structure project/test_structure.py)

include(selftest/Selftest.cmake)

add_subdirectory(bench)
include(module/Module.cmake)
include(guest/Guest.cmake)
