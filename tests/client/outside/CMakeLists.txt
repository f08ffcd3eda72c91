# A project that knows only the installed package. tests/e2e/test_cmake_package.py builds it.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

find_package(glm_offload CONFIG REQUIRED)
add_executable(outside outside.cc)
target_link_libraries(outside PRIVATE glm_offload::client)
