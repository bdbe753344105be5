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
install(FILES README.md CHANGELOG.md DESTINATION ${doc_folder})
install(FILES LICENSE DESTINATION ${doc_folder} RENAME copyright)
install(DIRECTORY docs examples DESTINATION ${doc_folder} USE_SOURCE_PERMISSIONS PATTERN man EXCLUDE PATTERN *.in EXCLUDE)
if(PINWATCH_NOTICES)
  install(FILES ${PINWATCH_NOTICES} DESTINATION ${doc_folder} RENAME third-party-notices)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The pinwatch developers")
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libs)
  set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
      "The library and its headers, the preload for unmodified programs, and the pinwatch command.")
  if(PINWATCH_PORTABLE)
    set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= 2.28), libgcc-s1 | libgcc1, libstdc++6")
  else()
    set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  endif()
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1, ibverbs-providers, libunwind8, libdw1")

  set(CPACK_PACKAGE_FILE_NAME pinwatch-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})

  set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
  set(CPACK_RPM_PACKAGE_LICENSE MIT)
  set(CPACK_RPM_PACKAGE_VENDOR ${CPACK_PACKAGE_CONTACT})
  set(CPACK_RPM_PACKAGE_DESCRIPTION ${CPACK_DEBIAN_PACKAGE_DESCRIPTION})
  set(CPACK_RPM_PACKAGE_SUGGESTS "libibverbs, elfutils-libs")
  file(WRITE ${PROJECT_BINARY_DIR}/ldconfig.sh "/sbin/ldconfig\n")
  set(CPACK_RPM_POST_INSTALL_SCRIPT_FILE ${PROJECT_BINARY_DIR}/ldconfig.sh)
  set(CPACK_RPM_POST_UNINSTALL_SCRIPT_FILE ${PROJECT_BINARY_DIR}/ldconfig.sh)
  # The demo's workload runs without libibverbs, and its liburing is no other package's business.
  # Nor is the simdjson of a portable package.
  if(PINWATCH_PORTABLE)
    set(CPACK_RPM_PACKAGE_REQUIRES libstdc++)
    set(own_simdjson "%define __requires_exclude libsimdjson\n")
  endif()
  set(CPACK_RPM_SPEC_MORE_DEFINE "${own_simdjson}%define __requires_exclude_from /(libexec|doc|pkgconfig)/\n%define __provides_exclude_from /libexec/\n%define _build_id_links none")
  set(CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION
      lib64/cmake lib64/pkgconfig libexec share/man share/man/man1 share/man/man3 share/man/man7
      share/bash-completion share/bash-completion/completions)
  list(TRANSFORM CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION PREPEND /usr/)
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
