# The host logic is compiled once, for the module and for the tests' stand-in.
add_library(glm_cuda_host OBJECT
  batch_router.cc cublas_gemm.cc cuda_allocator.cc cuda_backend.cc device_mlp.cc device_weights.cc
  expert_runner.cc hopper_tiles.cc resources.cc swiglu_runner.cc tuner.cc)
target_include_directories(glm_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(glm_cuda_host PUBLIC
  glm_cuda_sizes glm_memory_fit glm_model glm_routing spdlog::spdlog)

add_library(glm_cuda_hopper OBJECT hopper_gemm.cu)
target_include_directories(glm_cuda_hopper PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(glm_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)

add_library(glm_offload_cuda MODULE elementwise.cu)
target_link_libraries(glm_offload_cuda PRIVATE
  glm_cuda_host glm_cuda_hopper CUDA::cublasLt CUDA::cudart_static)
set_target_properties(glm_offload_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS glm_offload_cuda LIBRARY DESTINATION lib)
