glm_library(held_backend SOURCES held_backend.cc DEPS glm_backend glm_cpu_backend)
glm_test(batching SOURCES batch_queue_test.cc batch_scheduler_test.cc buffer_pool_test.cc front_ends_test.cc
         DEPS glm_batching glm_held_backend)
