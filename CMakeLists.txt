cmake_minimum_required(VERSION 3.25)
project(glm-offload VERSION 0.1.0 LANGUAGES C CXX)

include(cmake/Settings.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)

add_subdirectory(src/base)
add_subdirectory(src/tensor)
add_subdirectory(src/model)
add_subdirectory(src/checkpoint)
add_subdirectory(src/backend)

if(BUILD_TESTING)
  add_subdirectory(tests)
endif()
