include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pinwatch)
install(TARGETS pinwatch EXPORT pinwatch)
install(EXPORT pinwatch NAMESPACE pinwatch:: FILE pinwatch-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(pinwatch-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/pinwatch-config-version.cmake DESTINATION ${package_folder})

# Its paths are relative to itself, so that an installed tree can be moved.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE lib_to_include)
configure_file(cmake/pinwatch.pc.in pinwatch.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/pinwatch.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(doc_folder ${CMAKE_INSTALL_DATADIR}/doc/pinwatch)
install(DIRECTORY include/pinwatch TYPE INCLUDE)
install(FILES docs/man/pinwatch.3 DESTINATION ${CMAKE_INSTALL_MANDIR}/man3)
install(FILES docs/man/pinwatch-preload.7 DESTINATION ${CMAKE_INSTALL_MANDIR}/man7)
install(FILES README.md DESTINATION ${doc_folder})
install(FILES LICENSE DESTINATION ${doc_folder} RENAME copyright)
install(DIRECTORY docs examples DESTINATION ${doc_folder} PATTERN man EXCLUDE)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The pinwatch developers")
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libs)
  set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
      "The library and its headers, the preload for unmodified programs, and the pinwatch command.")
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1, ibverbs-providers, libunwind8")
  include(CPack)
endif()
