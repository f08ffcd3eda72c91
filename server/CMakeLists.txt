# Not CivetWeb's CMake package, which also demands its stand-alone server and C++ library.
find_path(CIVETWEB_INCLUDE_DIR civetweb.h REQUIRED)
find_library(CIVETWEB_LIBRARY civetweb REQUIRED)
find_package(OpenSSL REQUIRED)

glm_library(server
  SOURCES access.cc device_regions.cc engine.cc grpc_server.cc http_server.cc server_state.cc validate.cc
  DEPS glm_backend glm_batching glm_metrics glm_codec glm_command_line
  PRIVATE_DEPS glm_wire glm_stubs ${CIVETWEB_LIBRARY} OpenSSL::Crypto gRPC::grpc++_reflection)

target_include_directories(glm_server SYSTEM PRIVATE ${CIVETWEB_INCLUDE_DIR})

add_executable(glm-offload-server main.cc)
target_link_libraries(glm-offload-server PRIVATE glm_server glm_checkpoint)
if(GLM_OFFLOAD_CUDA)
  add_dependencies(glm-offload-server glm_offload_cuda)
endif()
install(TARGETS glm-offload-server)
