# GPU memory. See docs/testing.md.
add_library(fake-cuda SHARED gpu/fake/driver.cpp gpu/fake/gpu.cpp ${PROJECT_SOURCE_DIR}/base/linux/descriptor.cpp)
set(fake_cuda_folder ${CMAKE_CURRENT_BINARY_DIR}/fake-cuda)
set_target_properties(fake-cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${fake_cuda_folder})
# The LeakSanitizer of GCC 12 can crash on the dynamic TLS of a library that is opened late.
target_compile_options(fake-cuda PRIVATE ${test_options} -ftls-model=initial-exec)
target_link_options(fake-cuda PRIVATE LINKER:-Bsymbolic-functions)
set(on_the_fake LD_LIBRARY_PATH=${fake_cuda_folder})

# It has no path to the fake, and so takes the driver that the program has loaded.
add_library(linked-to-cuda MODULE gpu/linked.c)
target_link_libraries(linked-to-cuda PRIVATE fake-cuda)
set_target_properties(linked-to-cuda PROPERTIES SKIP_BUILD_RPATH ON)
set(plugin_definition LINKED_PLUGIN="$<TARGET_FILE:linked-to-cuda>")

function(gpu_test_program name)
  test_program(${name} SOURCES ${ARGN} LIBRARIES pinwatch pinwatch_base)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_DEFINITIONS ${plugin_definition})
  add_dependencies(${name} linked-to-cuda)
endfunction()

gpu_test_program(gpu-test gpu/cache_test.cpp gpu/opt_in_test.cpp gpu/tensors_test.cpp)
target_link_libraries(gpu-test PRIVATE pinning-verbs headers::fabric)
gtest_discover_tests(gpu-test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES TEST_PREFIX gpu.fake.
  PROPERTIES TIMEOUT 300 ENVIRONMENT ${on_the_fake})

test_program(gpu-preload-test SOURCES gpu/preload_test.cpp LIBRARIES pinning-verbs fake-cuda pinwatch_base)
preloaded_test(gpu.fake.preload gpu-preload-test PINWATCH_GPU=cuda)

if(PINWATCH_SANITIZE OR PINWATCH_CHECKS)
  return()
endif()

# These two run on the fake, and on the real driver where there is one.
add_library(cuda-interposer SHARED gpu/interposer.cpp)
test_program(gpu-conformance
  SOURCES gpu/assumptions_test.cpp gpu/host_view_test.cpp gpu/identity_test.cpp gpu/interception_test.cpp gpu/registration_test.cpp
  LIBRARIES selftest-gpu cuda-interposer pinwatch_base)
target_link_options(gpu-conformance PRIVATE LINKER:--export-dynamic-symbol=cuMemFree_v2)
gpu_test_program(gpu-matrix gpu/matrix.cpp)
target_link_libraries(gpu-matrix PRIVATE selftest-gpu pinwatch)
foreach(program gpu-conformance gpu-matrix)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_PREFIX gpu.fake.
    PROPERTIES TIMEOUT 300 ENVIRONMENT ${on_the_fake})
  # Some tests compare the GPU's free memory before and after a call.
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_PREFIX gpu.real. PROPERTIES RESOURCE_LOCK gpu TIMEOUT 1800)
endforeach()

add_executable(gpu-query-times gpu/query_times.cpp)
target_link_libraries(gpu-query-times PRIVATE pinwatch)
add_test(NAME gpu.real.times COMMAND gpu-query-times)
set_tests_properties(gpu.real.times PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)

# The rest compiles programs with the system's own compiler.
if(PINWATCH_QUICK_TESTS)
  return()
endif()

add_executable(gpu-subject gpu/subject.cpp)
target_compile_options(gpu-subject PRIVATE -O0 -g)
target_link_libraries(gpu-subject PRIVATE pinning-verbs fake-cuda)
add_library(gpu-programs OBJECT EXCLUDE_FROM_ALL gpu/links_both.c gpu/with_cudart.c)  # for clang-tidy
python_test(gpu.fake.programs gpu/test_programs.py)
