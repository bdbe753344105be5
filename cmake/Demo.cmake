# pinwatch-demo and its workload. In the build tree the workload stays among the examples.
set(workload_folder ${CMAKE_INSTALL_LIBEXECDIR}/pinwatch)
set(bin_to_workload ../examples)
configure_file(examples/pinwatch-demo.in bin/pinwatch-demo @ONLY)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBEXECDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE bin_to_workload)
string(APPEND bin_to_workload /pinwatch)
configure_file(examples/pinwatch-demo.in installed/pinwatch-demo @ONLY)
install(PROGRAMS ${PROJECT_BINARY_DIR}/installed/pinwatch-demo TYPE BIN)

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBEXECDIR}/pinwatch
           OUTPUT_VARIABLE workload_to_lib)
foreach(workload stale-demo stale-demo-io-uring)
  if(TARGET ${workload})
    set_property(TARGET ${workload} APPEND PROPERTY INSTALL_RPATH $ORIGIN $ORIGIN/${workload_to_lib})
    install(TARGETS ${workload} DESTINATION ${workload_folder})
  endif()
endforeach()

# RHEL 8 and Debian 11 have no liburing.so.2.
if(PINWATCH_PORTABLE AND TARGET examples::uring)
  file(REAL_PATH ${example_uring_LIBRARY} liburing)
  install(FILES ${liburing} DESTINATION ${workload_folder} RENAME liburing.so.2)
endif()
