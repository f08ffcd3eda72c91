set(proto glm_offload/v1/dense_layer.proto)
set(stem ${CMAKE_CURRENT_BINARY_DIR}/glm_offload/v1/dense_layer)
# Clients that build their message classes at run time, such as the Python tests, read this.
set(descriptors ${PROJECT_BINARY_DIR}/share/glm-offload/dense_layer.binpb)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/glm-offload)

add_custom_command(
  OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h ${descriptors}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR}
          --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          --descriptor_set_out=${descriptors} ${CMAKE_CURRENT_SOURCE_DIR}/${proto}
  DEPENDS ${proto})

glm_library(messages SOURCES ${stem}.pb.cc DEPS protobuf::libprotobuf)
target_include_directories(glm_messages SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
glm_library(stubs SOURCES ${stem}.grpc.pb.cc DEPS glm_messages gRPC::grpc++)

install(FILES ${proto} DESTINATION include/glm_offload/v1)
install(FILES ${descriptors} DESTINATION share/glm-offload)
