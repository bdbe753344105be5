add_library(matrix SHARED staleness/limits.cpp staleness/matrix.cpp)
target_link_libraries(matrix PRIVATE selftest-matrix pinwatch pinwatch_base loopback GTest::gtest)
target_compile_definitions(matrix PRIVATE PLUGIN_PATH="$<TARGET_FILE:plugin>")
add_dependencies(matrix plugin)

host_program(host-indirect matrix)

set(glibc "" __libc_malloc)
set(jemalloc ${jemalloc_library} mallctl)
set(mimalloc ${mimalloc_library} mi_malloc)
set(tcmalloc libtcmalloc_minimal.so.4 tc_malloc)
set(linked host-linked "")
set(preloaded host $<TARGET_FILE:pinwatch-preload>)
set(dlopened host "")
set(indirect host-indirect "")

# Each allocator and each way of loading once. scripts/test-wide plays the rest.
set(matrix_sample glibc.linked jemalloc.preloaded mimalloc.dlopened tcmalloc.indirect)

foreach(allocator glibc jemalloc mimalloc tcmalloc)
  foreach(loading linked preloaded dlopened indirect)
    list(GET ${allocator} 0 allocator_library)
    list(GET ${allocator} 1 allocator_symbol)
    list(GET ${loading} 0 program)
    list(GET ${loading} 1 preload)
    add_test(NAME matrix.${allocator}.${loading} COMMAND ${program} $<TARGET_FILE:matrix> ${allocator_symbol})
    set_tests_properties(matrix.${allocator}.${loading} PROPERTIES
      ENVIRONMENT "LD_PRELOAD=${preload}:${allocator_library};MIMALLOC_DECOMMIT_DELAY=0" SKIP_RETURN_CODE 77 TIMEOUT 900)
    if(NOT ${allocator}.${loading} IN_LIST matrix_sample)
      set_tests_properties(matrix.${allocator}.${loading} PROPERTIES LABELS wide)
    endif()
  endforeach()
endforeach()
