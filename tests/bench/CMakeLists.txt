find_package(benchmark REQUIRED)
set(PINWATCH_BENCH_CONDA "" CACHE PATH "A conda prefix with newer builds of UCX and libfabric")

# One program for each contestant, so that one's hooks do not tax another.
function(contestant name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(bench-${name} main.cpp ${arg_SOURCES})
  target_link_libraries(bench-${name} PRIVATE benchmark::benchmark ${arg_LIBRARIES})
endfunction()

add_library(bench-empty SHARED empty_library.c)
contestant(none SOURCES none.cpp LIBRARIES bench-empty)
contestant(ucx SOURCES ucx.cpp LIBRARIES PkgConfig::ucs)
contestant(libfabric SOURCES libfabric.cpp ../support/idle_verbs.cpp LIBRARIES PkgConfig::libfabric)
set_target_properties(bench-libfabric PROPERTIES ENABLE_EXPORTS ON)

if(EXISTS "${PINWATCH_BENCH_CONDA}/lib/libucs.so")
  contestant(ucx-conda SOURCES ucx.cpp LIBRARIES ${PINWATCH_BENCH_CONDA}/lib/libucs.so)
  target_include_directories(bench-ucx-conda SYSTEM PRIVATE ${PINWATCH_BENCH_CONDA}/include)
  target_compile_definitions(bench-ucx-conda PRIVATE NEWER_UCX)
endif()

# pinwatch's is a library, like a middleware. The program that runs it decides how it is loaded.
add_library(bench-pinwatch SHARED pinwatch.cpp)
target_link_libraries(bench-pinwatch PRIVATE pinwatch benchmark::benchmark examples::uring)
host_program(bench-indirect bench-pinwatch)

# For the preload, which opens libibverbs by its name.
add_library(idle-verbs SHARED ../support/idle_verbs.cpp)
set_target_properties(idle-verbs PROPERTIES
  OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/idle-verbs)
contestant(verbs SOURCES verbs.cpp LIBRARIES idle-verbs)
contestant(windows SOURCES windows.cpp LIBRARIES on-pinning-verbs)

# What capture.py runs.
pkg_check_modules(bench_mpi REQUIRED IMPORTED_TARGET ompi-c)
add_executable(bench-halo replays/halo.c)
target_link_libraries(bench-halo PRIVATE PkgConfig::bench_mpi)
add_library(record-mpi MODULE replays/recorder.c replays/record_mpi.c)
target_link_libraries(record-mpi PRIVATE PkgConfig::bench_mpi)
add_library(record-sockets MODULE replays/recorder.c replays/record_sockets.c)

add_executable(bench-messages messages.cpp)
target_link_libraries(bench-messages PRIVATE pinwatch benchmark::benchmark examples::uring)

add_test(NAME bench.smoke COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/compare.py
                                  --build ${PROJECT_BINARY_DIR} --smoke --plot smoke.svg)
# It is the longest test outside the guests, and its COST has ctest start it early.
set_tests_properties(bench.smoke PROPERTIES TIMEOUT 900 COST 1)

add_executable(bench-checks checks.cpp)
target_link_libraries(bench-checks PRIVATE pinning-verbs)
add_test(NAME bench.checks COMMAND pinwatch-tool run --sanitize --error-exitcode 9 -- $<TARGET_FILE:bench-checks>)
add_test(NAME bench.whole_job COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/tests/tool/whole_job.py $<TARGET_FILE:pinwatch-tool> . 10 0.01)
