include(CMakeFindDependencyMacro)

# gRPC's own package runs checks in C.
enable_language(C)
find_dependency(Threads)
find_dependency(OpenSSL)
find_dependency(absl CONFIG)
# Current Protobuf ships its own package; Debian's older one is found by CMake's module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf)
endif()
find_dependency(gRPC CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/glm_offload_targets.cmake)
