find_package(hwy CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(numa REQUIRED IMPORTED_TARGET numa)

glm_library(cpu_backend
  SOURCES cpu_backend.cc expert_runner.cc host_allocator.cc kernel.cc numa.cc packed_matrix.cc
          panel_writer.cc sizes.cc swiglu_runner.cc
  DEPS glm_model
  PRIVATE_DEPS glm_memory_fit glm_routing hwy::hwy PkgConfig::numa)

# clang takes over ten minutes to instrument the unrolled tiles, and no fuzzer aims at them.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer")
  set_source_files_properties(kernel.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
