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
target_link_libraries(bench-pinwatch PRIVATE pinwatch benchmark::benchmark)
host_program(bench-indirect bench-pinwatch)

add_executable(bench-messages messages.cpp)
target_link_libraries(bench-messages PRIVATE pinwatch benchmark::benchmark PkgConfig::liburing)

add_test(NAME bench.smoke COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/compare.py
                                  --build ${PROJECT_BINARY_DIR} --smoke --plot smoke.svg)
set_tests_properties(bench.smoke PROPERTIES TIMEOUT 900)
