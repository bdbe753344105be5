# libfabric is opened when first wanted, so only its headers are needed.
find_package(PkgConfig REQUIRED)
pkg_check_modules(libfabric REQUIRED libfabric>=1.13)
add_library(pinwatch_middleware OBJECT libfabric.cpp mirror.cpp)
target_include_directories(pinwatch_middleware SYSTEM PRIVATE ${libfabric_INCLUDE_DIRS})
