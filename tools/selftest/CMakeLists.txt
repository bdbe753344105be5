# Only the loop of the hits is timed. The rest is quicker to build with less.
add_compile_options(-O1 -g1)
set_source_files_properties(checks/times.cpp PROPERTIES COMPILE_OPTIONS -O2)

# The tests link these two as well.
add_library(selftest-matrix STATIC matrix/play.cpp matrix/runtimes.cpp matrix/system_calls.cpp matrix/unreported.cpp)
# The compiler must not reason away the allocations that the cells make on purpose.
target_compile_options(selftest-matrix PRIVATE -fno-builtin-malloc -fno-builtin-realloc -fno-builtin-free)
target_link_libraries(selftest-matrix PUBLIC rt)
add_library(selftest-gpu STATIC gpu/assumptions.cpp gpu/matrix.cpp)

# No test of a build with a sanitizer runs the program.
if(PINWATCH_SANITIZE)
  return()
endif()

set(folder ${CMAKE_INSTALL_LIBEXECDIR}/pinwatch)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBEXECDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE bin_to_libexec)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBEXECDIR}/pinwatch OUTPUT_VARIABLE to_lib)
cmake_path(SET CMAKE_RUNTIME_OUTPUT_DIRECTORY NORMALIZE ${PROJECT_BINARY_DIR}/bin/${bin_to_libexec}/pinwatch)
# CMake leaves a folder of the compiler's own out of the run path, and conda's is one.
get_directory_property(CMAKE_BUILD_RPATH DIRECTORY ${PROJECT_SOURCE_DIR}/examples DEFINITION CMAKE_BUILD_RPATH)

add_library(selftest-plugin MODULE matrix/plugin.c)
set_target_properties(selftest-plugin PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
install(TARGETS selftest-plugin DESTINATION ${folder})

add_library(selftest-common OBJECT
  main.cpp child.cpp device_run.cpp io_uring.cpp json.cpp report.cpp result.cpp table.cpp ../output/text.cpp
  checks/keys.cpp checks/stale_hits.cpp checks/times.cpp gpu/stand_in.cpp gpu/target.cpp)
target_link_libraries(selftest-common
  PUBLIC selftest-matrix selftest-gpu pinwatch $<TARGET_NAME_IF_EXISTS:loopback-io_uring>
  PRIVATE CLI11::CLI11 fmt::fmt$<$<BOOL:${PINWATCH_PORTABLE}>:-header-only> nlohmann_json::nlohmann_json)

function(selftest_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE selftest-common pinwatch_base)
  set_property(TARGET ${name} APPEND PROPERTY INSTALL_RPATH $ORIGIN $ORIGIN/${to_lib})
  add_dependencies(${name} selftest-plugin pinwatch-preload)
  install(TARGETS ${name} DESTINATION ${folder})
endfunction()

selftest_program(selftest-without-verbs without_verbs.cpp)
if(has_verbs AND TARGET loopback-verbs)
  selftest_program(selftest ${device_trial_sources}
    rdma/devices.cpp rdma/gpu_card.cpp rdma/grants.cpp rdma/key_order.cpp rdma/odp.cpp rdma/preload.cpp rdma/target.cpp rdma/windows.cpp)
  target_link_libraries(selftest PRIVATE loopback-verbs)
endif()
