add_subdirectory(memory)
add_subdirectory(routing)
add_subdirectory(cpu)
add_subdirectory(cuda/sizes)
if(GLM_OFFLOAD_CUDA)
  add_subdirectory(cuda)
endif()

glm_library(backend
  SOURCES create_backend.cc footprint.cc self_check.cc
  DEPS glm_model
  PRIVATE_DEPS glm_cpu_backend glm_cuda_sizes spdlog::spdlog ${CMAKE_DL_LIBS})
