// The codec against the generated parser.
#include "server/rpc/bulk_codec.h"

#include <grpc/grpc.h>

#include <random>

#include "absl/strings/str_join.h"
#include "tests/cpp/test_support.h"

namespace kernelwire {
namespace {

using Request = v1::WriteTensorRequest;

class BulkCodecTest : public testing::Test {
 protected:
  void SetUp() override { grpc_init(); }
  void TearDown() override { grpc_shutdown(); }
};

grpc::ByteBuffer CutAt(const std::string& bytes, size_t first, size_t second) {
  const grpc::Slice slices[] = {grpc::Slice(bytes.substr(0, first)),
                                grpc::Slice(bytes.substr(first, second - first)),
                                grpc::Slice(bytes.substr(second))};
  return {slices, std::size(slices)};
}

void ExpectSameAsGenerated(const std::string& bytes, grpc::ByteBuffer buffer) {
  Request expected;
  const bool valid = expected.ParseFromString(bytes);
  Request decoded;
  const absl::StatusOr<Payload> payload = DecodeBulk(buffer, Request::kDataFieldNumber, decoded);
  ASSERT_EQ(payload.ok(), valid) << testing::PrintToString(bytes);
  if (!valid) return;
  if (decoded.has_data()) decoded.set_data(absl::StrJoin(payload->pieces, ""));
  ASSERT_EQ(decoded.DebugString(), expected.DebugString());
}

std::string Slice(const std::string& data) {
  Request request;
  request.set_handle("handle");
  request.set_offset(int64_t{1} << 40);
  request.set_data(data);
  return request.SerializeAsString();
}

std::string Shared() {
  Request request;
  request.mutable_shared()->set_length(5);
  return request.SerializeAsString();
}

TEST_F(BulkCodecTest, AMessageCutAtAnyTwoOffsetsDecodesAlike) {
  std::string data(130, '\0');
  for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<char>(i * 7);
  const std::string bytes = Slice(data);
  for (size_t first = 0; first <= bytes.size(); ++first) {
    for (size_t second = first; second <= bytes.size(); ++second) {
      ExpectSameAsGenerated(bytes, CutAt(bytes, first, second));
    }
  }
}

TEST_F(BulkCodecTest, RepeatedReorderedUnknownAndTruncatedFieldsDecodeAlike) {
  // Fields 9 to 12, which the message does not have: a varint, bytes, a fixed32 and a group.
  const std::string unknown = "\x48\x01\x52\x02hi\x5d....\x63\x08\x01\x64";
  for (const std::string& whole : {Slice("first") + Slice("second"), Slice("data") + Shared(),
                                   Shared() + Slice(""), "\x22\x01x" + unknown + "\x10\x07"}) {
    for (size_t size = 0; size <= whole.size(); ++size) {
      const std::string bytes = whole.substr(0, size);
      for (size_t cut = 0; cut <= size; ++cut) ExpectSameAsGenerated(bytes, CutAt(bytes, cut, cut));
    }
  }
}

// A one-byte varint, written in `size` bytes.
std::string Padded(char value, size_t size) {
  std::string bytes(size, '\x80');
  bytes.back() = 0;
  bytes.front() = static_cast<char>(bytes.front() | value);
  return bytes;
}

TEST_F(BulkCodecTest, PaddedTagsAndLengthsDecodeAlikeAtAnyDepthOfGroups) {
  for (size_t size = 1; size <= 11; ++size) {
    // Field 4 is the data only outside a group. 0x63 and 0x64 open and close group 12.
    for (std::string fields :
         {Padded('\x48', size) + "\x01", '\x48' + Padded(1, size), Padded('\x22', size) + "\x01x",
          '\x22' + Padded(1, size) + "x", Padded('\x63', size) + '\x64',
          '\x63' + Padded('\x64', size), Padded('\x64', size) + '\x63'}) {
      for (int depth = 0; depth < 3; ++depth) {
        const std::string bytes = Slice("data") + fields;
        ExpectSameAsGenerated(bytes, CutAt(bytes, bytes.size() - 1, bytes.size()));
        fields.insert(0, 1, '\x63').push_back('\x64');
      }
    }
  }
}

TEST_F(BulkCodecTest, DamagedMessagesDecodeAlike) {
  const google::protobuf::LogSilencer quiet_about_invalid_utf8;
  std::mt19937 random(1);
  for (int trial = 0; trial < 20'000; ++trial) {
    std::string bytes = Shared() + Slice("some bytes");
    for (int i = 0; i < 2; ++i) bytes[random() % bytes.size()] = static_cast<char>(random());
    const size_t cut = random() % bytes.size();
    ExpectSameAsGenerated(bytes, CutAt(bytes, cut, cut));
  }
}

TEST_F(BulkCodecTest, EncodingGivesTheGeneratedBytesAndLendsThePayload) {
  for (const size_t size : {1, 127, 128, 1 << 21}) {
    const std::string data(size, 'x');
    v1::ReadTensorResponse message;
    message.set_offset(300);
    const grpc::ByteBuffer buffer =
        EncodeBulk(message, v1::ReadTensorResponse::kDataFieldNumber,
                   grpc::Slice(data.data(), data.size(), grpc::Slice::STATIC_SLICE));
    std::vector<grpc::Slice> slices;
    ASSERT_TRUE(buffer.Dump(&slices).ok());
    EXPECT_EQ(static_cast<const void*>(slices.back().begin()), data.data());
    std::string bytes;
    for (const grpc::Slice& slice : slices) bytes.append(slice.begin(), slice.end());
    message.set_data(data);
    EXPECT_EQ(bytes, message.SerializeAsString());
  }
}

}  // namespace
}  // namespace kernelwire
