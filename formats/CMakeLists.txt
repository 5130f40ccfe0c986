file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(pt2kit_formats STATIC ${sources})
target_include_directories(pt2kit_formats PUBLIC ${PROJECT_SOURCE_DIR} include PRIVATE ${CURL_INCLUDE_DIRS})
target_link_libraries(pt2kit_formats PUBLIC PkgConfig::DEPS fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  ${CMAKE_DL_LIBS})
# Highway compiles this file once for each instruction set by including it in itself.
set_source_files_properties(numeric/vector_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O3)
