find_package(CURL REQUIRED)

add_subdirectory(plan)

add_executable(glm-offload bench.cc forward.cc health.cc main.cc verify.cc)
target_link_libraries(glm-offload PRIVATE glm_client glm_checkpoint glm_checkpoint_format glm_command_line
  glm_plan CURL::libcurl)
install(TARGETS glm-offload)
