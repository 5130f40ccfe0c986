# The command links this too, since the shared library does not export it.
file(GLOB commands CONFIGURE_DEPENDS text/*.cpp options/*.cpp commands/*.cpp)
add_library(pt2kit_commands STATIC ${commands})
target_include_directories(pt2kit_commands PUBLIC ${PROJECT_SOURCE_DIR} include ../formats/include)
target_link_libraries(pt2kit_commands PUBLIC ${PT2KIT_FMT} nlohmann_json::nlohmann_json)
target_compile_definitions(pt2kit_commands PRIVATE PT2KIT_VERSION="${PROJECT_VERSION}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/lib/(text|options|commands|forward/plugin|bindings/python)/")
# An object library, so that the tests can reach what the shared library hides.
add_library(pt2kit_objects OBJECT ${sources})
target_include_directories(pt2kit_objects PUBLIC include)
target_link_libraries(pt2kit_objects PUBLIC pt2kit_commands pt2kit_formats pt2kit_gpu ${CMAKE_DL_LIBS})

add_library(pt2kit SHARED)
add_library(pt2kit::pt2kit ALIAS pt2kit)
target_link_libraries(pt2kit PRIVATE pt2kit_objects)
target_compile_features(pt2kit INTERFACE cxx_std_20)
target_include_directories(pt2kit INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/formats/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(pt2kit PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--as-needed)
# Threads that have used it call into it as they end.
target_link_options(pt2kit PRIVATE LINKER:-z,nodelete)
set_target_properties(pt2kit PROPERTIES SOVERSION 1 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(SKBUILD)
  # A wheel has no links, so each further name would be another copy.
  set_target_properties(pt2kit PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS pt2kit EXPORT pt2kit LIBRARY NAMELINK_SKIP)
else()
  set_target_properties(pt2kit PROPERTIES VERSION ${PROJECT_VERSION})
  install(TARGETS pt2kit EXPORT pt2kit)
endif()

add_subdirectory(forward/plugin)
add_subdirectory(bindings/python)

install(DIRECTORY include/ ${PROJECT_SOURCE_DIR}/formats/include/ TYPE INCLUDE)
install(EXPORT pt2kit NAMESPACE pt2kit:: FILE pt2kit-config.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/pt2kit)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(pt2kit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/pt2kit-config-version.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/pt2kit)
file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(pt2kit.pc.in pt2kit.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/pt2kit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
# The plug-in must match each machine's libtorch, so a package carries its source instead.
install(DIRECTORY forward/plugin/ DESTINATION ${CMAKE_INSTALL_DATADIR}/pt2kit/forward)
find_path(JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
install(DIRECTORY ${JSON_INCLUDE_DIR}/nlohmann DESTINATION ${CMAKE_INSTALL_DATADIR}/pt2kit/forward/include)
install(PROGRAMS forward/add_forward.py RENAME pt2-add-forward TYPE BIN)
