find_package(benchmark REQUIRED)

# One program for each contestant, so that one's hooks do not tax another.
function(contestant name source)
  add_executable(bench-${name} main.cpp ${source})
  target_link_libraries(bench-${name} PRIVATE benchmark::benchmark ${ARGN})
endfunction()

contestant(pinwatch pinwatch.cpp pinwatch)
contestant(ucx ucx.cpp PkgConfig::ucs)

add_test(NAME bench.smoke COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/compare.py
                                  --build ${PROJECT_BINARY_DIR} --smoke)
