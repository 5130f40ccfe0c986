add_library(pt2kit_cuda_double OBJECT runtime.cpp)
target_include_directories(pt2kit_cuda_double SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(pt2kit_cuda_double PUBLIC pt2kit_simulator)

# The unit tests again, in which "cuda" is now the double, and those that only it can run.
add_executable(pt2kit_tests_on_double double_test.cpp)
target_link_libraries(pt2kit_tests_on_double PRIVATE pt2kit_cuda_double pt2kit_test_cases)
add_test(NAME double COMMAND pt2kit_tests_on_double --test-suite=device,double --subcase-exclude=host,simulated)
set_tests_properties(double PROPERTIES ENVIRONMENT PT2KIT_REQUIRE_GPU=1)

# The library on the double. scripts/on-double makes an installation of it.
add_library(pt2kit_on_double SHARED controls.cpp)
target_link_libraries(pt2kit_on_double PRIVATE pt2kit_cuda_double pt2kit_objects)
target_link_options(pt2kit_on_double PRIVATE LINKER:--as-needed,-Bsymbolic)
# The package's own extension module would find the real library, in a process that has loaded both.
add_library(pt2kit_python_on_double MODULE ${PROJECT_SOURCE_DIR}/lib/bindings/python/core.cpp)
target_compile_definitions(pt2kit_python_on_double PRIVATE PT2KIT_VERSION="${PROJECT_VERSION}")
target_include_directories(pt2kit_python_on_double PRIVATE ${PROJECT_SOURCE_DIR} $<TARGET_PROPERTY:pt2kit,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(pt2kit_python_on_double PRIVATE pt2kit_on_double PkgConfig::PYTHON)
set_target_properties(pt2kit_on_double pt2kit_python_on_double PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/double)
