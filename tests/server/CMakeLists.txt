glm_library(replica_fixture
  SOURCES replica_fixture.cc
  DEPS glm_grpc_server glm_client glm_backend_fixture glm_held_backend)
glm_test(server SOURCES keyring_test.cc service_test.cc DEPS glm_replica_fixture glm_wire)
glm_test(http_listener SOURCES http_listener_test.cc DEPS glm_http_server)
