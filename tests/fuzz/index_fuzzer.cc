#include "tests/fuzz/memory_checkpoint.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace glm_offload;
  static Files files = {{"config.json", SmallConfig()},
                        {"a.safetensors", SmallWeights()},
                        {"b.safetensors", SmallWeights()}};
  files["model.safetensors.index.json"].assign(data, data + size);
  LoadAndRead(files);
  return 0;
}
