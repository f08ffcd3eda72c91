// Our parser and encoder against protobuf's own.
#include "wire/codec.h"

#include <random>
#include <utility>

#include "tests/status_matchers.h"

namespace glm_offload::wire {
namespace {

v1::ForwardDenseRequest RandomRequest(std::mt19937& random) {
  v1::ForwardDenseRequest request;
  if (random() % 4 != 0) request.set_layer_idx(static_cast<int>(random() % 9) - 2);
  if (random() % 2 != 0) request.set_scope(v1::SCOPE_BLOCK);
  if (random() % 4 == 0) request.mutable_device_location()->set_input_offset(random());
  if (random() % 4 == 0) return request;
  v1::Tensor& tensor = *request.mutable_tensor();
  tensor.set_dtype(static_cast<v1::DType>(random() % 4));
  while (random() % 3 != 0) tensor.add_shape(random());
  for (int size = random() % 200; size > 0; --size) tensor.mutable_data()->push_back(random());
  return request;
}

absl::StatusOr<v1::ForwardDenseRequest> ParseInRandomPieces(const std::string& bytes,
                                                            std::mt19937& random) {
  Pieces pieces;
  absl::Span<const std::byte> rest(reinterpret_cast<const std::byte*>(bytes.data()), bytes.size());
  for (; !rest.empty(); rest.remove_prefix(pieces.spans.back().size())) {
    pieces.spans.push_back(rest.subspan(0, random() % (random() % 2 == 0 ? 3 : 100)));
  }
  v1::ForwardDenseRequest request;
  ASSIGN_OR_RETURN(const Pieces data, Parse(pieces, request));
  std::string joined(data.size(), '\0');
  data.CopyTo(reinterpret_cast<std::byte*>(joined.data()));
  if (!joined.empty()) request.mutable_tensor()->set_data(joined);
  return request;
}

TEST(Codec, ParsesWhatProtobufParses) {
  std::mt19937 random(1);
  // An unknown varint, an unknown group, and a tensor with an unpacked dimension and empty data.
  const std::string oddities[] = {"\x78\x05", "\x7b\x08\x01\x7c", {"\x12\x04\x10\x07\x1a\x00", 6}};
  for (int round = 0; round < 2000; ++round) {
    std::string bytes;
    do {
      bytes +=
          random() % 3 == 0 ? oddities[random() % 3] : RandomRequest(random).SerializeAsString();
    } while (random() % 2 == 0);
    v1::ForwardDenseRequest expected;
    ASSERT_TRUE(expected.ParseFromString(bytes));
    ASSERT_OK_AND_ASSIGN(const auto actual, ParseInRandomPieces(bytes, random));
    ASSERT_EQ(actual.SerializeAsString(), expected.SerializeAsString());
  }
}

TEST(Codec, AgreesWithProtobufOnDamagedMessages) {
  std::mt19937 random(2);
  int refused = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string bytes = RandomRequest(random).SerializeAsString() + "\x18\x01";
    if (random() % 2 == 0) {
      bytes.resize(random() % bytes.size());
    } else {
      bytes[random() % std::min<size_t>(bytes.size(), 24)] = random();
    }
    v1::ForwardDenseRequest expected;
    const auto actual = ParseInRandomPieces(bytes, random);
    ASSERT_EQ(actual.ok(), expected.ParseFromString(bytes)) << testing::PrintToString(bytes);
    refused += actual.ok() ? 0 : 1;
    if (actual.ok()) {
      ASSERT_EQ(actual->SerializeAsString(), expected.SerializeAsString());
    }
  }
  EXPECT_GT(refused, 5000);
}

TEST(Codec, EncodesWhatProtobufParses) {
  std::mt19937 random(3);
  for (int round = 0; round < 500; ++round) {
    v1::ForwardDenseRequest request = RandomRequest(random);
    request.mutable_tensor();
    const std::string expected = request.SerializeAsString();
    const std::string data = std::exchange(*request.mutable_tensor()->mutable_data(), "");
    ASSERT_TRUE(request.ParseFromString(EncodePrefix(request, data.size()) + data));
    ASSERT_EQ(request.SerializeAsString(), expected);
  }
}

TEST(Codec, RefusesALargeEnvelope) {
  std::mt19937 random(4);
  std::string empty_tensors;
  while (empty_tensors.size() <= kMaxEnvelopeBytes) empty_tensors.append("\x12\x00", 2);
  EXPECT_THAT(ParseInRandomPieces(empty_tensors, random),
              FailsWith(absl::StatusCode::kInvalidArgument, "at most 65536 bytes besides"));
}

}  // namespace
}  // namespace glm_offload::wire
