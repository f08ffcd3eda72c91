add_subdirectory(api)
add_subdirectory(kserve)
add_subdirectory(direct)
add_subdirectory(grpc)
add_subdirectory(http)

add_executable(glm-offload-server flags.cc library_logs.cc main.cc)
target_link_libraries(glm-offload-server PRIVATE glm_grpc_server glm_http_server glm_checkpoint glm_wire
  $<TARGET_NAME_IF_EXISTS:absl::log_initialize> $<TARGET_NAME_IF_EXISTS:absl::log_globals>
  $<TARGET_NAME_IF_EXISTS:absl::log_sink_registry>)
if(GLM_OFFLOAD_CUDA)
  add_dependencies(glm-offload-server glm_offload_cuda)
endif()
install(TARGETS glm-offload-server)
