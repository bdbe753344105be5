# UCX reads its hook mode as it is loaded. The first is its default.
test_program(ucx-test SOURCES adapters/ucx_test.cpp LIBRARIES PkgConfig::ucs)
foreach(mode bistro reloc none)
  foreach(sources both hooks)
    preloaded_test(adapters.ucx.${mode}.${sources} ucx-test UCX_MEM_MMAP_HOOK_MODE=${mode} PINWATCH_SOURCES=${sources})
  endforeach()
endforeach()
add_library(ucx-user MODULE adapters/ucx_user.cpp)
target_link_libraries(ucx-user PRIVATE PkgConfig::ucs)
python_test(adapters.ucx.renamed adapters/test_renamed_ucx.py)

test_program(middleware-test
  SOURCES adapters/middleware_test.cpp support/idle_verbs.cpp
  LIBRARIES PkgConfig::ucs PkgConfig::libfabric)
set_target_properties(middleware-test PROPERTIES ENABLE_EXPORTS ON)
preloaded_test(adapters.middleware middleware-test)
preloaded_test(adapters.middleware.hooks_only middleware-test PINWATCH_SOURCES=hooks)
preloaded_test(adapters.middleware.reloc middleware-test UCX_MEM_MMAP_HOOK_MODE=reloc)
preloaded_test(adapters.middleware.no_ucx_hooks middleware-test UCX_MEM_MMAP_HOOK_MODE=none)
add_test(NAME adapters.middleware.one_call COMMAND middleware-test --gtest_filter=*Libfabric*)
set_tests_properties(adapters.middleware.one_call PROPERTIES
  ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:pinwatch> TIMEOUT 300)

pkg_check_modules(ompi REQUIRED IMPORTED_TARGET ompi-c)
test_program(open-mpi-test SOURCES adapters/open_mpi_test.cpp LIBRARIES PkgConfig::ompi open-pal pinning-verbs)
preloaded_test(adapters.open_mpi open-mpi-test)

add_executable(summarized adapters/summarized.cpp)
target_link_libraries(summarized PRIVATE on-pinning-verbs)
python_test(adapters.summary adapters/test_summary.py)
