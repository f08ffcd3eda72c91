find_package(civetweb CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

glm_library(server
  SOURCES access.cc device_regions.cc engine.cc grpc_server.cc http_server.cc server_state.cc validate.cc
  DEPS glm_backend glm_batching glm_metrics glm_codec glm_command_line
  PRIVATE_DEPS glm_wire glm_stubs civetweb::civetweb OpenSSL::Crypto gRPC::grpc++_reflection)

add_executable(glm-offload-server main.cc)
target_link_libraries(glm-offload-server PRIVATE glm_server glm_checkpoint)
if(GLM_OFFLOAD_CUDA)
  add_dependencies(glm-offload-server glm_offload_cuda)
endif()
install(TARGETS glm-offload-server)
