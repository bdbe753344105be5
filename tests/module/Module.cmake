# Only a guest has the module. Elsewhere, one test shows that asking for it fails.
test_program(module-test SOURCES module/device_test.cpp module/source_test.cpp LIBRARIES pinwatch pinwatch_base loopback)
target_compile_definitions(module-test PRIVATE PLUGIN_PATH="$<TARGET_FILE:plugin>")
add_dependencies(module-test plugin)
register_tests(module-test TEST_FILTER ModuleSetting.*)
test_program(module-keys-test SOURCES module/keys_test.cpp LIBRARIES pinwatch_base loopback)
add_executable(module-stress module/stress.cpp)
target_link_libraries(module-stress PRIVATE pinwatch_base loopback GTest::gtest)
