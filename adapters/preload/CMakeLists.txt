# It has hooks of its own, because the loader puts the dependencies of a preloaded library after
# libc. They announce to the one notifier in libpinwatch.so.
add_library(pinwatch-preload SHARED
  backing.cpp blindness.cpp files.cpp guard.cpp io_uring.cpp libfabric.cpp posts.cpp queues.cpp
  registrations.cpp ucx.cpp ucx_library.cpp verbs.cpp
  ../ummunotify/device.cpp)
target_link_libraries(pinwatch-preload PRIVATE pinwatch pinwatch_base pinwatch_hooks)
set_target_properties(pinwatch-preload PROPERTIES INSTALL_RPATH $ORIGIN)
pinwatch_interposing_library(pinwatch-preload ${CMAKE_CURRENT_SOURCE_DIR}/libpinwatch-preload.map)
install(TARGETS pinwatch-preload)
