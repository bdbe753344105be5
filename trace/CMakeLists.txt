add_library(pinwatch_trace OBJECT
  counts.cpp file.cpp log.cpp stacks.cpp status.cpp trace.cpp unwind.cpp)
target_link_libraries(pinwatch_trace PRIVATE headers::unwind)

# The unwinder for when libunwind cannot be used. libgcc_s calls malloc for the tables that a JIT has
# registered, and a hook may run under malloc's lock. Nothing registers with this private copy.
set(unwinder ${CMAKE_CURRENT_BINARY_DIR}/own_unwinder.o)
add_custom_command(OUTPUT ${unwinder} VERBATIM
  COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -Wl,-u,_Unwind_Backtrace -lgcc_eh -o ${unwinder}
  COMMAND ${CMAKE_OBJCOPY} --redefine-sym _Unwind_Backtrace=pinwatch_backtrace --redefine-sym _Unwind_GetIP=pinwatch_get_ip
          -G pinwatch_backtrace -G pinwatch_get_ip ${unwinder})
add_library(pinwatch_unwinder STATIC ${unwinder})
set_target_properties(pinwatch_unwinder PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(pinwatch_trace INTERFACE pinwatch_unwinder)
