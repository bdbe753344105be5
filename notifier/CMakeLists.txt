add_library(pinwatch_notifier OBJECT
  api.cpp gpu/gpu.cpp gpu/calls.cpp gpu/interception.cpp gpu/buffers.cpp hooked_call.cpp lost_pins.cpp mapping_info.cpp
  marks.cpp notifier.cpp userfaultfd/pause.cpp registry.cpp running_sources.cpp single_thread.cpp start.cpp upkeep.cpp
  userfaultfd/whole_mappings.cpp)
target_sources(pinwatch_notifier PRIVATE gpu/cuda.cpp module/source.cpp userfaultfd/source.cpp)
