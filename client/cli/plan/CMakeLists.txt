find_package(nlohmann_json 3.9 CONFIG REQUIRED)

glm_library(plan
  SOURCES cut.cc deployment.cc json_report.cc plan.cc text_report.cc
  DEPS glm_backend glm_checkpoint
  PRIVATE_DEPS glm_checkpoint_io nlohmann_json::nlohmann_json)
