add_library(pinwatch_cache OBJECT
  api.cpp handle.cpp hit.cpp housekeeping.cpp region.cpp setup.cpp
  backends/callbacks.cpp backends/io_uring.cpp
  domains/domains.cpp domains/fresh_keys.cpp domains/membership.cpp domains/quarantine.cpp
  engines/background.cpp engines/job.cpp engines/multi.cpp engines/multi_api.cpp engines/pieces.cpp
  leases/leases.cpp leases/slots.cpp
  miss/covering.cpp miss/keys.cpp miss/miss.cpp miss/planner.cpp
  reclaim/huge_pages.cpp reclaim/ledger.cpp reclaim/reclaimer.cpp)
target_sources(pinwatch_cache PRIVATE backends/$<$<NOT:$<BOOL:${has_fabric}>>:without_>libfabric.cpp)
target_sources(pinwatch_cache PRIVATE backends/$<$<NOT:$<BOOL:${has_verbs}>>:without_>verbs.cpp)
target_sources(pinwatch_cache PRIVATE ${device_trial_sources})
target_link_libraries(pinwatch_cache PRIVATE headers::fabric headers::verbs)

# Skylake and Cascade Lake decode a jump slowly if it touches a 32-byte boundary.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries PINWATCH_CAN_ALIGN_BRANCHES)
if(PINWATCH_CAN_ALIGN_BRANCHES)
  set_source_files_properties(api.cpp engines/multi_api.cpp PROPERTIES COMPILE_OPTIONS -Wa,-mbranches-within-32B-boundaries)
endif()
