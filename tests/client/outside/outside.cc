// Prints what layer 0 of the server at argv[1] makes of a row of ones.
#include <iostream>

#include "client/cpp/client.h"

int main(int /*argc*/, char** argv) {
  glm_offload::Client client({.target = argv[1]});
  std::vector<float> row(client.GetModelInfo().value().hidden_size(), 1);
  const absl::Span<std::byte> bytes(reinterpret_cast<std::byte*>(row.data()), row.size() * 4);
  const glm_offload::DenseCall call{0, {std::ssize(row)}, glm_offload::DType::kF32};
  if (!client.ForwardDenseAsync(call, bytes, bytes).get().ok()) return 1;
  for (const float value : row) std::cout << std::hexfloat << value << "\n";
}
