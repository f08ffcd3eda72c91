# Each folder depends only on those above it.
add_subdirectory(io)
add_subdirectory(config)
add_subdirectory(format)
add_subdirectory(hub)
add_subdirectory(pull)

glm_library(checkpoint
  SOURCES locate.cc open_model.cc outline.cc pull.cc watch_loading.cc
  DEPS glm_model
  PRIVATE_DEPS glm_checkpoint_hub glm_checkpoint_pull spdlog::spdlog)
