# These programs do not link pinwatch. Each runs under the preload, all its tests in one process.
function(preloaded_test name program)
  add_test(NAME ${name} COMMAND ${program})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:pinwatch-preload>;${ARGN}" TIMEOUT 300)
endfunction()

test_program(ummunotify-test SOURCES adapters/ummunotify_test.cpp)
preloaded_test(adapters.ummunotify ummunotify-test)

test_program(middleware-test
  SOURCES adapters/middleware_test.cpp support/idle_verbs.cpp
  LIBRARIES PkgConfig::ucs PkgConfig::libfabric)
set_target_properties(middleware-test PROPERTIES ENABLE_EXPORTS ON)
preloaded_test(adapters.middleware middleware-test)
preloaded_test(adapters.middleware.hooks_only middleware-test PINWATCH_SOURCES=hooks)
add_test(NAME adapters.middleware.one_call COMMAND middleware-test --gtest_filter=*Libfabric*)
set_tests_properties(adapters.middleware.one_call PROPERTIES
  ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:pinwatch> TIMEOUT 300)

add_test(NAME examples.own_cache COMMAND own-cache)
set_tests_properties(examples.own_cache PROPERTIES
  PASS_REGULAR_EXPRESSION "12 messages, 3 registrations, 0 wrong")
