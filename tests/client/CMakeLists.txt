glm_test(client SOURCES client_test.cc faulty_link.cc shards_test.cc transport_pool_test.cc
  DEPS glm_replica_fixture glm_sockets)

# The client loads the driver by name, and so finds this one, which is loaded already.
add_library(stand_in_driver SHARED stand_in_driver.cc)
set_target_properties(stand_in_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/driver)
target_link_libraries(client_test PRIVATE stand_in_driver)
target_link_options(client_test PRIVATE LINKER:--no-as-needed)
