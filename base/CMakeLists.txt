add_library(pinwatch_base OBJECT
  threads.cpp containers/arena.cpp
  linux/clock.cpp linux/descriptor.cpp linux/file_systems.cpp linux/kernel_trials.cpp
  linux/mapping_probes.cpp linux/mappings.cpp linux/userfaultfd.cpp
  loader/loaded_object.cpp loader/loader.cpp loader/loader_lock.cpp loader/search_order.cpp)
set_source_files_properties(loader/loaded_object.cpp loader/loader.cpp loader/loader_lock.cpp loader/search_order.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-sanitize=all")
if(has_verbs)
  set(device_trial_sources ${CMAKE_CURRENT_SOURCE_DIR}/device_trials.cpp ${CMAKE_CURRENT_SOURCE_DIR}/loopback_pair.cpp PARENT_SCOPE)
endif()
