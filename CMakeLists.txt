cmake_minimum_required(VERSION 3.20)
project(pinwatch VERSION 0.3.0 LANGUAGES C CXX
        DESCRIPTION "A memory registration cache that is never stale")

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" PROJECT_IS_TOP_LEVEL)  # as CMake 3.21 does

option(PINWATCH_BUILD_TESTS "Build the tests and benchmarks" OFF)
option(PINWATCH_QUICK_TESTS "Of the tests, build only those that need no middleware and no guest" OFF)
option(PINWATCH_BUILD_TOOL "Build the pinwatch command, and the preload that it needs" ${PROJECT_IS_TOP_LEVEL})
option(PINWATCH_BUILD_PRELOAD "Build the preload and the libraries that go with it" ${PROJECT_IS_TOP_LEVEL})
option(PINWATCH_INSTALL_DOCS "Install the manual, the man pages and the examples' source" ${PROJECT_IS_TOP_LEVEL})
option(PINWATCH_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(PINWATCH_REQUIRE_ALL "Fail if an optional dependency is missing" OFF)
option(PINWATCH_PORTABLE "Link the C++ runtime and fmt into the programs, for packages" OFF)
option(PINWATCH_WERROR "Treat compiler warnings as errors" OFF)
option(PINWATCH_CHECKS "Assert the lock order, the rules of hooks and other invariants; for development" OFF)
set(PINWATCH_NOTICES "" CACHE FILEPATH "The licences of what PINWATCH_PORTABLE links in, to be installed")
set(PINWATCH_SANITIZE "" CACHE STRING "The value for -fsanitize=, if any")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "The build type" FORCE)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where the libraries go, under the prefix")
endif()
include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)

# The build tree has the layout of an installed one, so the tool finds its libraries in both.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})

if(PINWATCH_BUILD_PRELOAD OR PINWATCH_BUILD_TOOL OR PINWATCH_BUILD_TESTS)
  set(builds_preload ON)
endif()

set(layers base trace runtime notifier hooks cache grants adapters)
foreach(layer ${layers})
  add_subdirectory(${layer})
  target_compile_options(pinwatch_${layer} PRIVATE -fno-plt)
endforeach()
list(TRANSFORM layers PREPEND pinwatch_)
# The checks keep state for each thread, so the preload must not get a second copy with the rest of base/.
target_sources(pinwatch_runtime PRIVATE $<$<BOOL:${PINWATCH_CHECKS}>:${PROJECT_SOURCE_DIR}/base/checks.cpp>)

add_library(pinwatch SHARED)
add_library(pinwatch::pinwatch ALIAS pinwatch)
target_link_libraries(pinwatch PRIVATE ${layers})
target_include_directories(pinwatch PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(pinwatch PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
pinwatch_interposing_library(pinwatch ${PROJECT_SOURCE_DIR}/cmake/libpinwatch.map)

# So a second copy of the library keeps to its own state.
target_link_options(pinwatch PRIVATE LINKER:-Bsymbolic)

include(cmake/Archive.cmake)

function(pinwatch_check_allocations target)
  target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/base/checked_allocation.cpp)
  target_link_options(${target} PRIVATE LINKER:--wrap=malloc,--wrap=_Znwm,--wrap=free)
endfunction()
if(PINWATCH_CHECKS)
  pinwatch_check_allocations(pinwatch)
  if(builds_preload)
    pinwatch_check_allocations(pinwatch-preload)
  endif()
endif()

# No test under AddressSanitizer or ThreadSanitizer runs the tool.
set(builds_tool ${PINWATCH_BUILD_TOOL})
if(PINWATCH_BUILD_TESTS AND NOT PINWATCH_SANITIZE MATCHES "address|thread")
  set(builds_tool ON)
endif()
needs_packages(builds_tool "the pinwatch command is not built" "CLI11 2.1" "fmt 7.1" "nlohmann_json 3.9" simdjson)
if(builds_tool)
  add_subdirectory(tools)
endif()
if(PINWATCH_BUILD_EXAMPLES OR PINWATCH_BUILD_TESTS)
  add_subdirectory(examples)
endif()
# The selftest moves bytes through the examples' loopback devices.
if(builds_tool AND TARGET stale-demo)
  add_subdirectory(tools/selftest)
endif()
if(PROJECT_IS_TOP_LEVEL AND TARGET stale-demo)
  include(cmake/Demo.cmake)
endif()
include(cmake/Packaging.cmake)

if(PINWATCH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
