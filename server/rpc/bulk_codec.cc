#include "server/rpc/bulk_codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <iterator>
#include <string>

namespace kernelwire {
namespace {

namespace io = google::protobuf::io;
using WireFormat = google::protobuf::internal::WireFormatLite;

uint32_t BytesTag(int field) {
  return WireFormat::MakeTag(field, WireFormat::WIRETYPE_LENGTH_DELIMITED);
}

absl::Status Malformed(const google::protobuf::MessageLite& message) {
  return absl::InvalidArgumentError("the message is not a valid " + message.GetTypeName());
}

struct Extent {
  size_t begin = 0;
  size_t length = 0;
};

// Copies all fields to `rest`, with the large one emptied so that it keeps its effect on a oneof.
// As in any parser, its last occurrence counts.
bool Split(grpc::ByteBuffer& buffer, int field, std::string& rest, Extent& payload) {
  grpc::ProtoBufferReader reader(&buffer);
  io::CodedInputStream input(&reader);
  io::StringOutputStream sink(&rest);
  io::CodedOutputStream output(&sink);
  // CodedInputStream takes tags and lengths of up to ten bytes, and the generated parser of five.
  const auto brief_since = [&](int start) { return input.CurrentPosition() - start <= 5; };
  int open_groups = 0;
  for (int start = 0; const uint32_t tag = input.ReadTag(); start = input.CurrentPosition()) {
    if (!brief_since(start)) return false;
    start = input.CurrentPosition();
    const WireFormat::WireType type = WireFormat::GetTagWireType(tag);
    // SkipField would take a whole group, whose fields need these checks too. The parser matches
    // its ends.
    if (type == WireFormat::WIRETYPE_START_GROUP || type == WireFormat::WIRETYPE_END_GROUP) {
      open_groups += type == WireFormat::WIRETYPE_START_GROUP ? 1 : -1;
      output.WriteTag(tag);
      continue;
    }
    if (type != WireFormat::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormat::SkipField(&input, tag, &output)) return false;
      continue;
    }
    int length = 0;
    std::string value;
    if (!input.ReadVarintSizeAsInt(&length) || !brief_since(start)) return false;
    const bool large = open_groups == 0 && tag == BytesTag(field);
    if (large)
      payload = {static_cast<size_t>(input.CurrentPosition()), static_cast<size_t>(length)};
    if (!(large ? input.Skip(length) : input.ReadString(&value, length))) return false;
    output.WriteTag(tag);
    output.WriteVarint64(value.size());
    output.WriteString(value);
  }
  return input.ConsumedEntireMessage();
}

}  // namespace

absl::StatusOr<Payload> DecodeBulk(grpc::ByteBuffer& buffer, int field,
                                   google::protobuf::MessageLite& message) {
  std::string rest;
  Extent left;
  Payload payload;
  if (!Split(buffer, field, rest, left) || !message.ParseFromString(rest) ||
      !buffer.Dump(&payload.slices).ok()) {
    return Malformed(message);
  }
  for (const grpc::Slice& slice : payload.slices) {
    const size_t skipped = std::min(left.begin, slice.size());
    const size_t taken = std::min(left.length, slice.size() - skipped);
    if (taken > 0) {
      payload.pieces.emplace_back(reinterpret_cast<const char*>(slice.begin()) + skipped, taken);
    }
    left = {left.begin - skipped, left.length - taken};
  }
  return payload;
}

grpc::ByteBuffer EncodeBulk(const google::protobuf::MessageLite& message, int field,
                            grpc::Slice payload) {
  std::string header = message.SerializeAsString();
  {
    io::StringOutputStream sink(&header);
    io::CodedOutputStream output(&sink);
    output.WriteTag(BytesTag(field));
    output.WriteVarint64(payload.size());
  }
  const grpc::Slice slices[] = {grpc::Slice(header), std::move(payload)};
  return {slices, std::size(slices)};
}

absl::Status Decode(grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message) {
  const bool valid =
      grpc::SerializationTraits<google::protobuf::MessageLite>::Deserialize(&buffer, &message).ok();
  return valid ? absl::OkStatus() : Malformed(message);
}

grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.ByteSizeLong());
  message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

}  // namespace kernelwire
