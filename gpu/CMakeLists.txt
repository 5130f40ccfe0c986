file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(no_cuda|cuda_[a-z]+)\\.cpp$")
add_library(pt2kit_gpu STATIC ${sources})
target_link_libraries(pt2kit_gpu PUBLIC pt2kit_formats)

if(PT2KIT_HAS_CUDA)
  target_sources(pt2kit_gpu PRIVATE cuda_accelerator.cpp cuda_context.cpp cuda_kernels.cu)
  # Linked statically, so that the library loads on a machine with no driver.
  target_link_libraries(pt2kit_gpu PRIVATE CUDA::cudart_static)
  # Fused multiply-adds would round differently from the CPU. A kernel that spills or has a stack frame fails the build.
  target_compile_options(pt2kit_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0;-Xfatbin=-compress-all;--Werror=all-warnings>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--ptxas-options=--warn-on-spills$<COMMA>--warn-on-local-memory-usage$<COMMA>--warning-as-error>")
else()
  target_sources(pt2kit_gpu PRIVATE no_cuda.cpp)
endif()
