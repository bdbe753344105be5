# This part goes into libpinwatch.so.
add_library(pinwatch_adapters OBJECT external_cache_monitor.cpp)
target_link_libraries(pinwatch_adapters PRIVATE headers::fabric)
if(has_fabric)
  target_sources(pinwatch_adapters PRIVATE libfabric/monitor.cpp)
else()
  target_sources(pinwatch_adapters PRIVATE libfabric/without_libfabric.cpp)
endif()

if(NOT builds_preload)
  return()
endif()

add_library(pinwatch-preload SHARED guard.cpp loader_interposers.cpp open_mpi.cpp summary.cpp
  ucx/interposers.cpp ucx/library.cpp
  sanitizer/keys.cpp sanitizer/lock.cpp sanitizer/quarantine.cpp sanitizer/releases.cpp sanitizer/transfers.cpp)
target_link_libraries(pinwatch-preload PRIVATE pinwatch pinwatch_base headers::fabric headers::uring headers::verbs)
set_source_files_properties(loader_interposers.cpp sanitizer/allocator.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-foptimize-sibling-calls;-fno-sanitize=all")

if(has_fabric)
  target_sources(pinwatch-preload PRIVATE libfabric/interposers.cpp libfabric/transfers.cpp)
endif()
if(has_uring)
  target_sources(pinwatch-preload PRIVATE io_uring/interposers.cpp io_uring/requests.cpp)
endif()
if(has_verbs)
  target_sources(pinwatch-preload PRIVATE
    sanitizer/cached_keys.cpp
    verbs/backing.cpp verbs/copies.cpp verbs/devx.cpp verbs/domains.cpp verbs/failures.cpp verbs/interposers.cpp
    verbs/posts.cpp verbs/queues.cpp verbs/registrations.cpp verbs/work_queues.cpp)
endif()

# Only the sanitizer loads these two.
add_library(pinwatch-ucp SHARED ucx/transfers.cpp)
target_link_libraries(pinwatch-ucp PRIVATE pinwatch-preload pinwatch pinwatch_base)
add_library(pinwatch-sanitizer SHARED sanitizer/allocator.cpp)
target_link_libraries(pinwatch-sanitizer PRIVATE pinwatch-preload pinwatch_base)

add_library(pinwatch-ummunotify SHARED ummunotify/device.cpp ummunotify/interposers.cpp)
target_link_libraries(pinwatch-ummunotify PRIVATE pinwatch pinwatch_base)

foreach(library pinwatch-preload pinwatch-sanitizer pinwatch-ucp pinwatch-ummunotify)
  # Otherwise libpinwatch.so would have to export the type information of our base classes.
  target_compile_options(${library} PRIVATE -fno-rtti)
  set_target_properties(${library} PROPERTIES INSTALL_RPATH $ORIGIN)
  pinwatch_interposing_library(${library} ${PROJECT_SOURCE_DIR}/cmake/lib${library}.map)
  install(TARGETS ${library})
endforeach()
