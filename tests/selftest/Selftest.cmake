# `pinwatch selftest`. tests/guest has it on Soft-RoCE.
set(registry_post _ZN8pinwatch8notifier8Registry4postERKNS0_6ChangeEl)
add_library(broken-pinwatch SHARED selftest/broken_invalidation.cpp)
target_compile_definitions(broken-pinwatch PRIVATE REGISTRY_POST="${registry_post}")
target_link_libraries(broken-pinwatch PRIVATE ${layers})
target_link_options(broken-pinwatch PRIVATE LINKER:--wrap=${registry_post} LINKER:-Bsymbolic)
pinwatch_interposing_library(broken-pinwatch ${PROJECT_SOURCE_DIR}/cmake/libpinwatch.map)
set_target_properties(broken-pinwatch PROPERTIES
  OUTPUT_NAME pinwatch SOVERSION ${PROJECT_VERSION_MAJOR} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/broken)

add_library(simulated-card MODULE selftest/simulated_card.cpp)
target_link_libraries(simulated-card PRIVATE pinning-verbs)
target_compile_options(simulated-card PRIVATE ${test_options})
set_target_properties(simulated-card PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

python_test(selftest selftest/test_selftest.py)

# It skips without a GPU, and the fake driver is not on its path.
python_test(gpu.real.selftest selftest/on_real_gpus.py)
set_tests_properties(gpu.real.selftest PROPERTIES RESOURCE_LOCK gpu)
