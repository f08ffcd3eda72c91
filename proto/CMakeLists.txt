# glm_protobuf(NAME STEM [DESCRIPTORS FILE]) defines the library glm_NAME with the messages of
# STEM.proto.
function(glm_protobuf name stem)
  cmake_parse_arguments(ARG "" "DESCRIPTORS" "" ${ARGN})
  set(out ${CMAKE_CURRENT_BINARY_DIR}/${stem})
  add_custom_command(
    OUTPUT ${out}.pb.cc ${out}.pb.h ${ARG_DESCRIPTORS}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${CMAKE_CURRENT_BINARY_DIR}
            $<$<BOOL:${ARG_DESCRIPTORS}>:--descriptor_set_out=${ARG_DESCRIPTORS}>
            ${CMAKE_CURRENT_SOURCE_DIR}/${stem}.proto
    DEPENDS ${stem}.proto
    COMMAND_EXPAND_LISTS)
  glm_library(${name} SOURCES ${out}.pb.cc DEPS protobuf::libprotobuf)
  target_include_directories(glm_${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
endfunction()

# Clients that build their message classes at run time, such as the Python tests, read this.
set(descriptors ${PROJECT_BINARY_DIR}/share/glm-offload/dense_layer.binpb)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/glm-offload)

glm_protobuf(messages glm_offload/v1/dense_layer DESCRIPTORS ${descriptors})
glm_protobuf(kserve_messages kserve/inference)

install(FILES glm_offload/v1/dense_layer.proto DESTINATION include/glm_offload/v1)
install(FILES ${descriptors} DESTINATION share/glm-offload)
