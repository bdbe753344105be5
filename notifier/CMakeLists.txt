add_library(pinwatch_notifier OBJECT
  api.cpp failed_registration.cpp hook_status.cpp hooked_call.cpp lost_pins.cpp mapping_info.cpp mode.cpp notifier.cpp registry.cpp
  source.cpp start.cpp
  gpu/buffers.cpp gpu/calls.cpp gpu/cuda.cpp gpu/interception.cpp gpu/source.cpp
  module/source.cpp
  userfaultfd/joining.cpp userfaultfd/pause.cpp userfaultfd/source.cpp userfaultfd/whole_mappings.cpp)
