file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(FILTER sources EXCLUDE REGEX "/hash_avx")
endif()
set_source_files_properties(packed/hash_avx2.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -mavx2)
# GCC 12 warns of its own intrinsics.
set_source_files_properties(packed/hash_avx512.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-mavx512f;$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
add_library(pt2kit_formats STATIC ${sources})
target_include_directories(pt2kit_formats PUBLIC ${PROJECT_SOURCE_DIR} include PRIVATE ${CURL_INCLUDE_DIRS})
target_include_directories(pt2kit_formats SYSTEM PRIVATE ${UTFCPP_INCLUDE_DIR})
target_link_libraries(pt2kit_formats PUBLIC PkgConfig::DEPS ${PT2KIT_FMT} nlohmann_json::nlohmann_json Threads::Threads
  ${CMAKE_DL_LIBS})
# Highway compiles this file once for each instruction set by including it in itself.
set_source_files_properties(numeric/vector_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O3)

if(PT2KIT_PORTABLE)
  # auditwheel carries only what something links, and libcurl is loaded on first use. So this stands in for it.
  file(GENERATE OUTPUT empty.cpp CONTENT "")
  add_library(pt2kit_curl MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  target_link_libraries(pt2kit_curl PRIVATE -Wl,--no-as-needed ${CURL_LINK_LIBRARIES})
  install(TARGETS pt2kit_curl DESTINATION ${CMAKE_INSTALL_LIBDIR})
  target_compile_definitions(pt2kit_formats PRIVATE PT2KIT_CARRIES_CURL)
endif()
