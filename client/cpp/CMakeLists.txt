glm_library(client
  SOURCES chunks.cc client.cc load_balancer.cc shard_info.cc shard_map.cc target.cc token_source.cc
          region/cuda_mapping.cc region/mapped_region.cc region/shared_buffers.cc
          transport/direct.cc transport/endpoint.cc
          transport/shared_memory.cc transport/stream.cc transport/transport_pool.cc
  DEPS glm_tensor glm_messages
  PRIVATE_DEPS glm_wire ${CMAKE_DL_LIBS})
add_library(glm_offload::client ALIAS glm_client)
target_compile_features(glm_client PUBLIC cxx_std_20)

# find_package(glm_offload) gives glm_offload::client.
set(headers ${CMAKE_INSTALL_INCLUDEDIR}/glm-offload)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/glm_offload)
set_target_properties(glm_client PROPERTIES EXPORT_NAME client)
install(TARGETS glm_client glm_base glm_codec glm_messages glm_sockets glm_tensor glm_wire
        EXPORT glm_offload_targets COMPONENT client INCLUDES DESTINATION ${headers})
install(FILES client.h DESTINATION ${headers}/client/cpp COMPONENT client)
install(FILES ${PROJECT_SOURCE_DIR}/src/glm_offload/types.h
        DESTINATION ${headers}/glm_offload COMPONENT client)
install(FILES ${PROJECT_BINARY_DIR}/proto/glm_offload/v1/dense_layer.pb.h
        DESTINATION ${headers}/glm_offload/v1 COMPONENT client)
install(EXPORT glm_offload_targets NAMESPACE glm_offload:: DESTINATION ${package} COMPONENT client)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(glm_offload-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES glm_offload-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/glm_offload-config-version.cmake
        DESTINATION ${package} COMPONENT client)
