glm_library(base
  SOURCES busy_poll.cc call_deadline.cc cgroup.cc cpu_limit.cc host_memory.cc memory_limit.cc
          socket_address.cc task_runner.cc text_file.cc thread_pool.cc token_file.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format absl::span absl::time
       absl::cleanup absl::core_headers absl::function_ref Threads::Threads)
