glm_library(grpc_server
  SOURCES grpc_server.cc grpc_service.cc listener.cc shed_calls.cc unread_replies.cc
  DEPS glm_engine
  PRIVATE_DEPS glm_api glm_direct_server glm_kserve glm_wire gRPC::grpc++_reflection)
target_compile_definitions(glm_grpc_server PUBLIC GLM_GRPC_MINOR_VERSION=${gRPC_VERSION_MINOR})
