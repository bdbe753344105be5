# The module's DKMS packages. They hold only source, so this is a project of its own that needs no compiler.
cmake_minimum_required(VERSION 3.20)
set(top ${CMAKE_CURRENT_LIST_DIR}/../..)
file(STRINGS ${top}/CMakeLists.txt version REGEX "^project")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(pinwatch-dkms VERSION ${version} LANGUAGES NONE
        DESCRIPTION "The source of pinwatch's kernel module, for DKMS")

configure_file(dkms.conf.in dkms.conf @ONLY)
# A .deb knows its scripts by these names.
configure_file(install.in postinst @ONLY FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
configure_file(remove.in prerm @ONLY FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)

file(GLOB sources ../*.[ch])
install(FILES ${sources} ../Kbuild ${PROJECT_BINARY_DIR}/dkms.conf DESTINATION src/pinwatch-${version})
install(FILES 90-pinwatch.rules DESTINATION lib/udev/rules.d)
install(FILES modules-load.conf DESTINATION lib/modules-load.d RENAME pinwatch.conf)
install(FILES ${top}/docs/module.md DESTINATION share/doc/pinwatch-dkms)
install(FILES ${top}/LICENSE DESTINATION share/doc/pinwatch-dkms RENAME copyright)

set(CPACK_PACKAGE_CONTACT "The pinwatch developers")
set(CPACK_PACKAGE_VENDOR ${CPACK_PACKAGE_CONTACT})
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_VERBATIM_VARIABLES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_ARCHITECTURE all)
set(CPACK_DEBIAN_PACKAGE_SECTION kernel)
set(CPACK_DEBIAN_PACKAGE_DEPENDS dkms)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The module tells a process when its registered memory loses its pages.")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_BINARY_DIR}/postinst ${PROJECT_BINARY_DIR}/prerm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
set(CPACK_RPM_PACKAGE_ARCHITECTURE noarch)
set(CPACK_RPM_PACKAGE_LICENSE "MIT OR GPL-2.0-only")
set(CPACK_RPM_PACKAGE_REQUIRES dkms)
set(CPACK_RPM_PACKAGE_REQUIRES_PREUN dkms)
set(CPACK_RPM_PACKAGE_DESCRIPTION ${CPACK_DEBIAN_PACKAGE_DESCRIPTION})
# In an upgrade the old package's removal comes after the new one's %post, but before its %posttrans.
set(CPACK_RPM_POST_TRANS_SCRIPT_FILE ${PROJECT_BINARY_DIR}/postinst)
set(CPACK_RPM_PRE_UNINSTALL_SCRIPT_FILE ${PROJECT_BINARY_DIR}/prerm)
set(CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION /usr/src /usr/lib/udev /usr/lib/udev/rules.d /usr/lib/modules-load.d)
include(CPack)
