#include "tests/fuzz/memory_checkpoint.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace glm_offload;
  static const std::string weights = SmallWeights();
  LoadAndRead({{"config.json", {data, data + size}}, {"model.safetensors", weights}});
  return 0;
}
