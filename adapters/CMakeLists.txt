# This part goes into libpinwatch.so.
add_library(pinwatch_adapters OBJECT external_cache_monitor.cpp)
target_link_libraries(pinwatch_adapters PRIVATE headers::fabric)

# The preload has hooks of its own, because the loader puts the dependencies of a preloaded library after
# libc. They report to the one notifier in libpinwatch.so.
add_library(pinwatch-preload SHARED files.cpp guard.cpp ucx/interposers.cpp ucx/library.cpp ummunotify/device.cpp
  sanitizer/keys.cpp sanitizer/lock.cpp sanitizer/quarantine.cpp sanitizer/releases.cpp sanitizer/transfers.cpp)
target_link_libraries(pinwatch-preload PRIVATE
  pinwatch pinwatch_base pinwatch_hooks headers::fabric headers::uring headers::verbs)

if(has_fabric)
  target_sources(pinwatch_adapters PRIVATE libfabric/monitor.cpp)
  target_sources(pinwatch-preload PRIVATE libfabric/interposers.cpp libfabric/transfers.cpp)
else()
  target_sources(pinwatch_adapters PRIVATE libfabric/without_libfabric.cpp)
endif()
if(has_uring)
  target_sources(pinwatch-preload PRIVATE io_uring/interposers.cpp io_uring/requests.cpp)
endif()
target_sources(pinwatch-preload PRIVATE verbs/bypass_warning.cpp)
if(has_verbs)
  target_sources(pinwatch-preload PRIVATE
    verbs/backing.cpp verbs/copies.cpp verbs/devx.cpp verbs/interposers.cpp verbs/posts.cpp verbs/queues.cpp
    verbs/registrations.cpp verbs/work_queues.cpp)
endif()

# Only the sanitizer loads this one.
add_library(pinwatch-ucp SHARED ucx/transfers.cpp)
target_link_libraries(pinwatch-ucp PRIVATE pinwatch-preload pinwatch_base)

foreach(library pinwatch-preload pinwatch-ucp)
  # Otherwise libpinwatch.so would have to export the type information of our base classes.
  target_compile_options(${library} PRIVATE -fno-rtti)
  set_target_properties(${library} PROPERTIES INSTALL_RPATH $ORIGIN)
  pinwatch_interposing_library(${library} ${PROJECT_SOURCE_DIR}/cmake/lib${library}.map)
  install(TARGETS ${library})
endforeach()
