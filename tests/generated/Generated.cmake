add_library(generated-program OBJECT generated/program.cpp ../base/linux/descriptor.cpp ../base/linux/mappings.cpp)
add_executable(generated)
target_link_libraries(generated PRIVATE generated-program on-pinning-verbs)
# tests/guest runs this one.
add_library(on-soft-roce OBJECT generated/on_soft_roce.cpp)
target_link_libraries(on-soft-roce PUBLIC loopback)
add_executable(generated-on-soft-roce)
target_link_libraries(generated-on-soft-roce PRIVATE generated-program on-soft-roce)

function(generated_test name seeds steps)
  add_test(NAME generated.${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_LIST_DIR}/compare.py
                                          $<TARGET_FILE:generated> $<TARGET_FILE:pinwatch-preload> ${seeds} ${steps})
  set_tests_properties(generated.${name} PROPERTIES TIMEOUT 3000 ${ARGN})
endfunction()
generated_test(sample 30 200)
generated_test(many 1000 400 LABELS wide)
