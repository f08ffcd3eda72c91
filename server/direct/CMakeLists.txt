glm_library(direct_server
  SOURCES direct_server.cc shared_memory_link.cc socket_link.cc
  DEPS glm_engine glm_sockets)
