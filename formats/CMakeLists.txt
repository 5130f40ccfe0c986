file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(pt2kit_formats STATIC ${sources})
target_include_directories(pt2kit_formats PUBLIC ${PROJECT_SOURCE_DIR} include)
target_link_libraries(pt2kit_formats PUBLIC PkgConfig::DEPS fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
# Highway compiles this file once for each instruction set by including it in itself.
set_source_files_properties(numeric/vector_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O3)

# With room to inline nlohmann's lexer, parsing takes a fifth fewer instructions.
set_source_files_properties(io/json.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS
  "$<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:-O3;--param=max-inline-insns-single=600;--param=inline-unit-growth=400>")

# xxHash picks AVX2 or AVX-512 at run time only if it was built to, and under another name.
include(CheckCXXSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::DEPS)
check_cxx_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h PT2KIT_XXH_DISPATCH)
target_compile_definitions(pt2kit_formats PRIVATE $<$<BOOL:${PT2KIT_XXH_DISPATCH}>:PT2KIT_XXH_DISPATCH>)
