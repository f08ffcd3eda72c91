glm_library(base
  SOURCES cpu_limit.cc host_memory.cc task_runner.cc text_file.cc thread_pool.cc token_file.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format absl::span absl::time
       absl::cleanup absl::function_ref Threads::Threads)

find_package(nlohmann_json 3.9 CONFIG REQUIRED)
glm_library(command_line
  SOURCES command_line.cc flag_file.cc logging.cc
  DEPS glm_base absl::flags absl::flags_parse spdlog::spdlog
  PRIVATE_DEPS nlohmann_json::nlohmann_json)
target_compile_definitions(glm_command_line PRIVATE GLM_OFFLOAD_VERSION="${PROJECT_VERSION}")
