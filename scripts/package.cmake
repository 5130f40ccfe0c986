# The .deb that CPack makes.
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE RENAME copyright TYPE DOC)
install(FILES ${PROJECT_SOURCE_DIR}/README.md TYPE DOC)
if(PT2KIT_PORTABLE)
  install(DIRECTORY ${PT2KIT_LICENCES}/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/licences)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "pt2kit maintainers")
set(CPACK_PACKAGE_DESCRIPTION "The command pt2, the library libpt2kit with its headers, and the Python package.")
set(CPACK_STRIP_FILES ON)
# All but the component "forward".
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} pt2kit Unspecified /)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libcurl4 | libcurl4t64, ca-certificates")  # It is loaded, and not linked.
include(CPack)
