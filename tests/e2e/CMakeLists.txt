# It has the CUDA module's name, so it gets a folder of its own.
add_library(scripted_backend MODULE scripted_backend.cc)
target_link_libraries(scripted_backend PRIVATE glm_cpu_backend)
set_target_properties(scripted_backend PROPERTIES
  OUTPUT_NAME glm_offload_cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/scripted)
