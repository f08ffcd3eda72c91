glm_library(base
  SOURCES cpu_limit.cc host_memory.cc thread_pool.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format absl::span absl::time
       absl::cleanup absl::function_ref absl::synchronization Threads::Threads)
