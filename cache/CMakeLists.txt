add_library(pinwatch_cache OBJECT
  api.cpp covering.cpp fresh_keys.cpp leases.cpp lookup.cpp miss.cpp quarantine.cpp
  reclaimer.cpp region.cpp retire.cpp setup.cpp slots.cpp backends/io_uring.cpp)
target_sources(pinwatch_cache PRIVATE backends/$<$<NOT:$<BOOL:${has_verbs}>>:without_>verbs.cpp)
target_link_libraries(pinwatch_cache PRIVATE headers::verbs)

# Skylake and Cascade Lake decode a jump slowly if it touches a 32-byte boundary.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries PINWATCH_CAN_ALIGN_BRANCHES)
if(PINWATCH_CAN_ALIGN_BRANCHES)
  set_source_files_properties(api.cpp PROPERTIES COMPILE_OPTIONS -Wa,-mbranches-within-32B-boundaries)
endif()
