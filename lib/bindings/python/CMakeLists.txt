add_library(pt2kit_python MODULE core.cpp)
target_include_directories(pt2kit_python PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(pt2kit_python PRIVATE PT2KIT_VERSION="${PROJECT_VERSION}")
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
  set(metadata pt2kit-${PROJECT_VERSION}.dist-info)
  file(CONFIGURE OUTPUT metadata/METADATA CONTENT "Metadata-Version: 2.1\nName: pt2kit\nVersion: ${PROJECT_VERSION}\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/metadata/METADATA entry_points.txt
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/python/${metadata})
  # Where Debian's Python looks.
  foreach(name pt2kit ${metadata})
    file(RELATIVE_PATH link_target /lib/python3/dist-packages /${CMAKE_INSTALL_LIBDIR}/python/${name})
    file(CREATE_LINK ${link_target} ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name} DESTINATION lib/python3/dist-packages)
  endforeach()
  file(RELATIVE_PATH python_from_bin /${CMAKE_INSTALL_BINDIR} /${CMAKE_INSTALL_LIBDIR}/python)
  configure_file(pt2-serve.in pt2-serve @ONLY)
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/pt2-serve TYPE BIN)
endif()
install(TARGETS pt2kit_python DESTINATION ${package_folder})
install(DIRECTORY pt2kit/ DESTINATION ${package_folder} PATTERN __pycache__ EXCLUDE)
