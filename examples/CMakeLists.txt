find_package(PkgConfig REQUIRED)
pkg_check_modules(libibverbs REQUIRED IMPORTED_TARGET libibverbs)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing)

# Does not link pinwatch, so that the tests can also make unmodified programs of it.
add_library(loopback STATIC loopback/io_uring.cpp loopback/verbs.cpp)
target_link_libraries(loopback PUBLIC PkgConfig::libibverbs PkgConfig::liburing)

foreach(example own-cache stale-demo verbs-cache)
  string(REPLACE - _ source ${example})
  add_executable(${example} ${source}.cpp)
  target_link_libraries(${example} PRIVATE pinwatch loopback)
endforeach()

pkg_check_modules(librdmacm REQUIRED IMPORTED_TARGET librdmacm)
foreach(side client server)
  add_executable(storage-${side} storage/${side}.cpp storage/connection.cpp)
  target_link_libraries(storage-${side} PRIVATE pinwatch PkgConfig::librdmacm PkgConfig::libibverbs)
endforeach()
