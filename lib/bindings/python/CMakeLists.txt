add_library(pt2kit_capsule MODULE capsule.cpp)
target_include_directories(pt2kit_capsule PRIVATE ${PROJECT_SOURCE_DIR})
# The package loads the library first, so this needs no path to it.
target_link_libraries(pt2kit_capsule PRIVATE pt2kit)
set_target_properties(pt2kit_capsule PROPERTIES PREFIX "" OUTPUT_NAME _capsule)

# A wheel holds the whole installation inside the package. Otherwise the package goes beside the library.
if(SKBUILD)
  set(package_folder .)
  set_target_properties(pt2kit_capsule PROPERTIES INSTALL_RPATH $ORIGIN/lib)  # For auditwheel to find it.
else()
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/python/pt2kit)
  # Where Debian's Python looks.
  file(RELATIVE_PATH link_target /lib/python3/dist-packages /${package_folder})
  file(CREATE_LINK ${link_target} ${CMAKE_CURRENT_BINARY_DIR}/pt2kit SYMBOLIC)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/pt2kit DESTINATION lib/python3/dist-packages)
endif()
install(TARGETS pt2kit_capsule DESTINATION ${package_folder})
install(DIRECTORY pt2kit/ DESTINATION ${package_folder} PATTERN __pycache__ EXCLUDE)
