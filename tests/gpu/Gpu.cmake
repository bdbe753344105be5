# What pinwatch assumes of NVIDIA's driver. See docs/testing.md.
add_library(cuda-interposer SHARED gpu/interposer.cpp)
test_program(gpu-conformance
  SOURCES gpu/host_view_test.cpp gpu/identity_test.cpp gpu/interception_test.cpp gpu/registration_test.cpp
  LIBRARIES cuda-interposer pinwatch_base)
target_link_options(gpu-conformance PRIVATE LINKER:--export-dynamic-symbol=cuMemFree_v2)
# Some tests compare the GPU's free memory before and after a call.
gtest_discover_tests(gpu-conformance DISCOVERY_MODE PRE_TEST TEST_PREFIX gpu. PROPERTIES RESOURCE_LOCK gpu TIMEOUT 300)
add_executable(gpu-query-times gpu/query_times.cpp)
