add_library(pinwatch_cache OBJECT
  api.cpp engines/background.cpp covering.cpp domains/domains.cpp fork.cpp domains/fresh_keys.cpp gpu.cpp handle.cpp huge_pages.cpp engines/job.cpp
  keys.cpp leases/leases.cpp lookup.cpp domains/membership.cpp miss.cpp engines/multi.cpp engines/multi_api.cpp engines/pieces.cpp domains/quarantine.cpp reclaimer.cpp region.cpp retire.cpp
  setup.cpp leases/slots.cpp backends/callbacks.cpp backends/io_uring.cpp)
target_sources(pinwatch_cache PRIVATE backends/$<$<NOT:$<BOOL:${has_fabric}>>:without_>libfabric.cpp)
target_sources(pinwatch_cache PRIVATE backends/$<$<NOT:$<BOOL:${has_verbs}>>:without_>verbs.cpp)
target_sources(pinwatch_cache PRIVATE $<$<BOOL:${has_verbs}>:${PROJECT_SOURCE_DIR}/base/odp_trial.cpp>)
target_link_libraries(pinwatch_cache PRIVATE headers::fabric headers::verbs)

# Skylake and Cascade Lake decode a jump slowly if it touches a 32-byte boundary.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries PINWATCH_CAN_ALIGN_BRANCHES)
if(PINWATCH_CAN_ALIGN_BRANCHES)
  set_source_files_properties(api.cpp engines/multi_api.cpp PROPERTIES COMPILE_OPTIONS -Wa,-mbranches-within-32B-boundaries)
endif()
