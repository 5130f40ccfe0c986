find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(pt2 ${sources})
target_link_libraries(pt2 PRIVATE pt2kit_commands pt2kit CLI11::CLI11)
target_compile_definitions(pt2 PRIVATE PT2KIT_VERSION="${PROJECT_VERSION}" PT2KIT_DESCRIPTION="${PROJECT_DESCRIPTION}")
set_source_files_properties(parser.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Relative, so that an installation works under any prefix and after a move.
file(RELATIVE_PATH library_folder ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(pt2 PROPERTIES INSTALL_RPATH "$ORIGIN/${library_folder}")
install(TARGETS pt2)
install(FILES completions/pt2.bash RENAME pt2 DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES completions/_pt2 DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
install(FILES completions/pt2.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
