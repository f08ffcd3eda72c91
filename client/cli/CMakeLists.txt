add_executable(glm-offload bench.cc forward.cc main.cc verify.cc)
target_link_libraries(glm-offload PRIVATE glm_client glm_checkpoint glm_safetensors glm_command_line)
install(TARGETS glm-offload)
