# Only the loop of the hits is timed. The rest is quicker to build with less.
add_compile_options(-O1 -g1)
set_source_files_properties(checks/times.cpp PROPERTIES COMPILE_OPTIONS -O2)

# The tests link these two as well.
add_library(selftest-matrix STATIC matrix/play.cpp matrix/runtimes.cpp matrix/system_calls.cpp matrix/unreported.cpp)
# The compiler must not reason away the allocations that the cells make on purpose.
target_compile_options(selftest-matrix PRIVATE -fno-builtin-malloc -fno-builtin-realloc -fno-builtin-free)
target_link_libraries(selftest-matrix PUBLIC rt)
add_library(selftest-gpu STATIC gpu/assumptions.cpp gpu/matrix.cpp)
