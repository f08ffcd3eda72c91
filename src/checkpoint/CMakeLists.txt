find_package(nlohmann_json 3.9 CONFIG REQUIRED)

glm_library(safetensors
  SOURCES file.cc json.cc safetensors.cc
  DEPS glm_tensor
  PRIVATE_DEPS nlohmann_json::nlohmann_json)

glm_library(checkpoint
  SOURCES checkpoint.cc config.cc decode.cc families.cc layer_list.cc open_model.cc
          quantization_config.cc repository.cc stored_matrix.cc tensor_index.cc unsupported.cc
  DEPS glm_model glm_safetensors)
