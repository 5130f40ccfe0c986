add_library(pt2kit_python MODULE core.cpp)
target_include_directories(pt2kit_python PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(pt2kit_python PRIVATE pt2kit PkgConfig::PYTHON)
set_target_properties(pt2kit_python PROPERTIES PREFIX "" OUTPUT_NAME _core.abi3)
# A RUNPATH would hide the interpreter's own RPATH. Conda's Python finds its libstdc++ that way, and conda's PyTorch
# cannot be imported once the system's older one is loaded.
target_link_options(pt2kit_python PRIVATE LINKER:--disable-new-dtags)

# A wheel holds the whole installation inside the package. Otherwise the package goes beside the library.
if(SKBUILD)
  set(package_folder .)
  set_target_properties(pt2kit_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
else()
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/python/pt2kit)
  set_target_properties(pt2kit_python PROPERTIES INSTALL_RPATH $ORIGIN/../..)
  # Where Debian's Python looks.
  file(RELATIVE_PATH link_target /lib/python3/dist-packages /${package_folder})
  file(CREATE_LINK ${link_target} ${CMAKE_CURRENT_BINARY_DIR}/pt2kit SYMBOLIC)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/pt2kit DESTINATION lib/python3/dist-packages)
endif()
install(TARGETS pt2kit_python DESTINATION ${package_folder})
install(DIRECTORY pt2kit/ DESTINATION ${package_folder} PATTERN __pycache__ EXCLUDE)
