glm_library(codec SOURCES codec.cc DEPS glm_tensor glm_messages)
glm_library(wire SOURCES grpc_transport.cc DEPS glm_codec gRPC::grpc++)
