test_program(verbs-test SOURCES guest/verbs_test.cpp LIBRARIES pinwatch loopback)
test_program(preload-test SOURCES guest/preload_test.cpp LIBRARIES loopback)

set(suite ${CMAKE_CURRENT_LIST_DIR}/suite)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${suite})
execute_process(COMMAND ${suite} list OUTPUT_VARIABLE checks COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[a-z_]+" checks "${checks}")

foreach(flavour odp pinned)
  set(common LABELS guest SKIP_RETURN_CODE 77 WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
  add_test(NAME guest.${flavour}.boot COMMAND ${suite} boot ${flavour})
  set_tests_properties(guest.${flavour}.boot PROPERTIES
    ${common} FIXTURES_SETUP guest.${flavour} RUN_SERIAL ON TIMEOUT 1500)
  foreach(check IN LISTS checks)
    add_test(NAME guest.${flavour}.${check} COMMAND ${suite} report ${flavour} ${check})
    set_tests_properties(guest.${flavour}.${check} PROPERTIES ${common} FIXTURES_REQUIRED guest.${flavour})
  endforeach()
endforeach()
