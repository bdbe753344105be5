# This part goes into libpinwatch.so. libfabric is opened when first wanted, so only its headers are needed.
find_package(PkgConfig REQUIRED)
pkg_check_modules(libfabric REQUIRED libfabric>=1.13)
add_library(pinwatch_adapters OBJECT external_cache_monitor.cpp libfabric/monitor.cpp)
target_include_directories(pinwatch_adapters SYSTEM PRIVATE ${libfabric_INCLUDE_DIRS})

# The preload has hooks of its own, because the loader puts the dependencies of a preloaded library after
# libc. They report to the one notifier in libpinwatch.so.
add_library(pinwatch-preload SHARED
  files.cpp guard.cpp io_uring/interposers.cpp libfabric/interposers.cpp ucx/interposers.cpp ucx/library.cpp
  ummunotify/device.cpp verbs/backing.cpp verbs/bypass_warning.cpp verbs/interposers.cpp verbs/posts.cpp
  verbs/queues.cpp verbs/registrations.cpp)
target_link_libraries(pinwatch-preload PRIVATE pinwatch pinwatch_base pinwatch_hooks)
# Otherwise libpinwatch.so would have to export the type information of our base classes.
target_compile_options(pinwatch-preload PRIVATE -fno-rtti)
set_target_properties(pinwatch-preload PROPERTIES INSTALL_RPATH $ORIGIN)
pinwatch_interposing_library(pinwatch-preload ${PROJECT_SOURCE_DIR}/cmake/libpinwatch-preload.map)
install(TARGETS pinwatch-preload)
