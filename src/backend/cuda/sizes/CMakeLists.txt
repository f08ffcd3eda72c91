glm_library(cuda_sizes
  SOURCES buffer_sizes.cc weight_sizes.cc
  DEPS glm_model)
