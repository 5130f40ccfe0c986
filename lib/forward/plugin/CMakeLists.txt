# The libtorch plug-in. It also builds by itself, since it must match the libtorch of the machine that runs it:
#   cmake -S THIS_FOLDER -B plugin -DTorch_ROOT=PREFIX
# PREFIX is a conda environment, or the torch folder of a pip installation.
cmake_minimum_required(VERSION 3.22)
project(pt2kit_forward LANGUAGES CXX)

# Torch's own CMake package would demand a CUDA compiler for a CUDA build, and nothing here needs one.
# Not cached, so that a build folder follows a new Torch_ROOT.
find_path(TORCH_INCLUDE_DIR ATen/core/ivalue.h HINTS ${Torch_ROOT} PATH_SUFFIXES include NO_CACHE)
find_library(TORCH_LIBRARY torch HINTS ${Torch_ROOT} PATH_SUFFIXES lib NO_CACHE)
find_path(JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
if(NOT TORCH_INCLUDE_DIR OR NOT TORCH_LIBRARY)
  if(PROJECT_IS_TOP_LEVEL OR Torch_ROOT)
    message(FATAL_ERROR "libtorch was not found; set Torch_ROOT to a conda environment or to pip's torch folder")
  endif()
  message(STATUS "libtorch was not found, so pt2 run and pt2 benchmark --forward are left out")
  return()
endif()
cmake_path(GET TORCH_LIBRARY PARENT_PATH torch_folder)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
include(GNUInstallDirs)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(pt2kit_forward MODULE ${sources})
target_compile_features(pt2kit_forward PRIVATE cxx_std_20)
target_include_directories(pt2kit_forward SYSTEM PRIVATE ${TORCH_INCLUDE_DIR} ${JSON_INCLUDE_DIR})
# libtorch itself has no symbol that we use, and is what brings in the CUDA kernels.
target_link_libraries(pt2kit_forward PRIVATE -Wl,--no-as-needed ${TORCH_LIBRARY} ${torch_folder}/libtorch_cpu.so ${torch_folder}/libc10.so ${CMAKE_DL_LIBS})
# One translation unit, because libtorch's headers take far longer to compile than this code does.
set_target_properties(pt2kit_forward PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH ${torch_folder})
install(TARGETS pt2kit_forward DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT forward)

# A conda libtorch needs the newer C++ runtime beside it, and a process can have only one. This file names it, and pt2
# starts again with it preloaded.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so.6 OUTPUT_VARIABLE our_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REAL_PATH "${our_runtime}" our_runtime)
file(REAL_PATH ${torch_folder}/libstdc++.so.6 their_runtime)
string(REGEX MATCH "[0-9][0-9.]*$" our_version "${our_runtime}")
string(REGEX MATCH "[0-9][0-9.]*$" their_version "${their_runtime}")
if(NOT their_version VERSION_GREATER our_version)
  set(their_runtime "")
endif()
file(GENERATE OUTPUT $<TARGET_FILE:pt2kit_forward>.preload CONTENT "${their_runtime}")
install(FILES $<TARGET_FILE:pt2kit_forward>.preload DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT forward)
