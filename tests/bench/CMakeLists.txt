add_executable(backend_bench backend_bench.cc)
target_link_libraries(backend_bench PRIVATE glm_backend_fixture glm_command_line)
set_target_properties(backend_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_executable(cpu_limits EXCLUDE_FROM_ALL cpu_limits.cc)
target_link_libraries(cpu_limits PRIVATE glm_base)
target_compile_options(cpu_limits PRIVATE -march=native -ffp-contract=fast)
set_target_properties(cpu_limits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

if(GLM_OFFLOAD_CUDA)
  target_compile_definitions(backend_bench PRIVATE GLM_OFFLOAD_CUDA)
  target_link_libraries(backend_bench PRIVATE CUDA::cudart_static)
  add_dependencies(backend_bench glm_offload_cuda)
endif()
