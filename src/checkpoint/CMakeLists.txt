find_package(CURL REQUIRED)
find_package(nlohmann_json 3.9 CONFIG REQUIRED)

glm_library(safetensors
  SOURCES file.cc json.cc safetensors.cc
  DEPS glm_tensor
  PRIVATE_DEPS nlohmann_json::nlohmann_json)

glm_library(checkpoint
  SOURCES checkpoint.cc config.cc decode.cc extract.cc families.cc layer_list.cc locate.cc
          open_model.cc partial_file.cc progress.cc pull.cc quantization_config.cc repository.cc
          stored_matrix.cc tensor_index.cc unsupported.cc
          hub/cache.cc hub/client.cc hub/http.cc hub/hub_repository.cc hub/settings.cc
  DEPS glm_model glm_safetensors
  PRIVATE_DEPS CURL::libcurl spdlog::spdlog)
