# This folder also builds by itself, against an installed pinwatch.
if(NOT TARGET pinwatch::pinwatch)
  cmake_minimum_required(VERSION 3.25)
  project(pinwatch-examples LANGUAGES C CXX)
  find_package(pinwatch 0.1 REQUIRED)
endif()
set(CMAKE_CXX_STANDARD 20)
include_directories(${CMAKE_CURRENT_SOURCE_DIR}/..)

find_package(PkgConfig REQUIRED)
pkg_check_modules(libibverbs REQUIRED IMPORTED_TARGET libibverbs)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing)

# Does not link pinwatch, so that the tests can also make unmodified programs of it.
add_library(loopback STATIC loopback/io_uring.cpp loopback/verbs.cpp)
target_link_libraries(loopback PUBLIC PkgConfig::libibverbs PkgConfig::liburing)

foreach(example own-cache stale-demo verbs-cache)
  string(REPLACE - _ source ${example})
  add_executable(${example} ${source}.cpp)
  target_link_libraries(${example} PRIVATE pinwatch::pinwatch loopback)
endforeach()

enable_language(C)  # the project that adds this folder may use only C++
add_executable(transport transport.c)
target_link_libraries(transport PRIVATE pinwatch::pinwatch PkgConfig::libibverbs)

pkg_check_modules(librdmacm REQUIRED IMPORTED_TARGET librdmacm)
foreach(side client server)
  add_executable(storage-${side} storage/${side}.cpp storage/connection.cpp)
  target_link_libraries(storage-${side} PRIVATE pinwatch::pinwatch PkgConfig::librdmacm PkgConfig::libibverbs)
endforeach()
