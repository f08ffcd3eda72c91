find_package(OpenSSL 3 REQUIRED)

glm_library(codec SOURCES codec.cc DEPS glm_tensor glm_messages)
glm_library(sockets SOURCES byte_stream.cc direct_protocol.cc local_socket.cc tls_context.cc
            DEPS glm_codec PRIVATE_DEPS OpenSSL::SSL)
glm_library(wire SOURCES grpc_call.cc grpc_transport.cc resolver.cc tls.cc DEPS glm_sockets gRPC::grpc++)
