glm_library(base
  SOURCES cpu_limit.cc host_memory.cc thread_pool.cc token_file.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format absl::span absl::time
       absl::cleanup absl::function_ref absl::synchronization Threads::Threads)

glm_library(command_line
  SOURCES command_line.cc
  DEPS glm_base absl::flags absl::flags_parse spdlog::spdlog)
target_compile_definitions(glm_command_line PRIVATE GLM_OFFLOAD_VERSION="${PROJECT_VERSION}")
