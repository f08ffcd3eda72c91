# Not CivetWeb's CMake package, which also demands its stand-alone server and C++ library.
find_path(CIVETWEB_INCLUDE_DIR civetweb.h REQUIRED)
find_library(CIVETWEB_LIBRARY civetweb REQUIRED)
find_package(OpenSSL REQUIRED)

# What reads a caller's bytes, apart so that a fuzzer needs no more.
glm_library(requests
  SOURCES kserve_infer.cc validate.cc
  DEPS glm_codec spdlog::spdlog
  PRIVATE_DEPS glm_kserve_messages)

glm_library(server
  SOURCES access.cc dense_layer_api.cc device_regions.cc engine.cc grpc_server.cc grpc_service.cc
          http_server.cc kserve_api.cc library_logs.cc reporter.cc server_state.cc
          shared_memory_server.cc watchdog.cc
  DEPS glm_backend glm_batching glm_metrics glm_requests glm_command_line
  PRIVATE_DEPS glm_wire glm_kserve_messages ${CIVETWEB_LIBRARY} OpenSSL::Crypto gRPC::grpc++_reflection
               $<TARGET_NAME_IF_EXISTS:absl::log_initialize> $<TARGET_NAME_IF_EXISTS:absl::log_globals>
               $<TARGET_NAME_IF_EXISTS:absl::log_sink_registry>)
target_compile_definitions(glm_server PRIVATE GLM_GRPC_MINOR_VERSION=${gRPC_VERSION_MINOR})
target_include_directories(glm_server SYSTEM PRIVATE ${CIVETWEB_INCLUDE_DIR})

add_executable(glm-offload-server flags.cc main.cc)
target_link_libraries(glm-offload-server PRIVATE glm_server glm_checkpoint)
if(GLM_OFFLOAD_CUDA)
  add_dependencies(glm-offload-server glm_offload_cuda)
endif()
install(TARGETS glm-offload-server)
