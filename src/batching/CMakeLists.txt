glm_library(batching
  SOURCES batch_queue.cc buffer_pool.cc
  DEPS glm_tensor absl::flat_hash_map)
