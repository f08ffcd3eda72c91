find_package(OpenSSL REQUIRED)

glm_library(engine
  SOURCES access.cc device_regions.cc engine.cc keyring.cc reporter.cc server_state.cc session.cc
          validate.cc watchdog.cc
  DEPS glm_backend glm_batching glm_codec glm_command_line glm_metrics
  absl::cord
  PRIVATE_DEPS OpenSSL::Crypto)
