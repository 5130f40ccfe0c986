find_package(doctest REQUIRED)

# What the tests and the fuzzer share.
file(GLOB shared CONFIGURE_DEPENDS support/files.cpp fuzz/*.cpp)
list(FILTER shared EXCLUDE REGEX "/(fuzzer|replay_test)\\.cpp$")
add_library(pt2kit_fuzz_targets STATIC ${shared})
target_link_libraries(pt2kit_fuzz_targets PUBLIC pt2kit_objects)
target_compile_definitions(pt2kit_fuzz_targets PRIVATE PT2KIT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

file(GLOB simulator CONFIGURE_DEPENDS support/simulated_*.cpp)
add_library(pt2kit_simulator STATIC ${simulator})
target_link_libraries(pt2kit_simulator PUBLIC pt2kit_formats)
# Kernels read the same memory as words of several widths.
target_compile_options(pt2kit_simulator PRIVATE -fno-strict-aliasing)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS support/*.cpp formats/*.cpp gpu/*.cpp lib/*.cpp fuzz/*_test.cpp)
list(REMOVE_ITEM sources ${shared} ${simulator})
add_library(pt2kit_test_cases OBJECT ${sources})
target_link_libraries(pt2kit_test_cases PUBLIC pt2kit_fuzz_targets pt2kit_simulator doctest::doctest)
target_compile_definitions(pt2kit_test_cases PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
# Optimizing the cases takes longer than it saves.
target_compile_options(pt2kit_test_cases PRIVATE $<$<CONFIG:Release>:-Og>)
# For support/io_faults.cpp and allocation_faults.cpp.
target_link_options(pt2kit_test_cases PUBLIC LINKER:--wrap=pwrite,--wrap=fsync,--wrap=ftruncate,--wrap=rename,--wrap=unlink,--wrap=_Znwm)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(pt2kit_tests)
target_link_libraries(pt2kit_tests PRIVATE pt2kit_test_cases)
add_test(NAME unit COMMAND pt2kit_tests)

if(PT2KIT_HAS_CUDA)
  add_subdirectory(cuda_double)
endif()

if(PT2KIT_SANITIZE MATCHES fuzzer)
  add_executable(pt2kit_fuzzer fuzz/fuzzer.cpp)
  target_link_libraries(pt2kit_fuzzer PRIVATE pt2kit_fuzz_targets)
  target_link_options(pt2kit_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
