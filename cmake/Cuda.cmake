# The CUDA backend is built by default wherever a recent enough toolkit is found.
set(minimum_cuda 12.9)
find_package(CUDAToolkit ${minimum_cuda} QUIET)
option(GLM_OFFLOAD_CUDA "Build the CUDA backend" ${CUDAToolkit_FOUND})

if(GLM_OFFLOAD_CUDA)
  find_package(CUDAToolkit ${minimum_cuda} REQUIRED)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
  # Ampere and Ada, Hopper, and both Blackwells; the last also as PTX for later cards.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90-real;100-real;120" CACHE STRING "")
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  # Debian 12's CMake 3.25.1 does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
else()
  message(STATUS "Building without the CUDA backend, which needs CUDA ${minimum_cuda} or later")
endif()
