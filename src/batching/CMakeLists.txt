glm_library(batching
  SOURCES batch_queue.cc batch_scheduler.cc buffer_pool.cc walks.cc
  DEPS glm_tensor absl::flat_hash_map absl::node_hash_map)
