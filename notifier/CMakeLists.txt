add_library(pinwatch_notifier OBJECT
  api.cpp gpu.cpp gpu_call.cpp gpu_interception.cpp gpu_watches.cpp hooked_call.cpp lost_pins.cpp mapping_info.cpp
  marks.cpp notifier.cpp pause.cpp registry.cpp running_sources.cpp single_thread.cpp start.cpp upkeep.cpp
  whole_mappings.cpp)
target_sources(pinwatch_notifier PRIVATE sources/cuda.cpp sources/module.cpp sources/userfaultfd.cpp)
