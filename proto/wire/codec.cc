#include "proto/wire/codec.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "common/text.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "kernels/check/refuse.h"
#include "proto/wire/transport.h"

namespace attnd::wire {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

// Proto3 has no groups, and one could hide any number of fields.
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

constexpr int kLongestVarint = 10;

void AppendVarint(uint64_t value, absl::Cord& out) {
  std::array<uint8_t, kLongestVarint> bytes{};
  const uint8_t* end =
      google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(value, bytes.data());
  out.Append(absl::string_view(reinterpret_cast<const char*>(bytes.data()), end - bytes.data()));
}

// Copies a message's encoding, but for the contents of its `bytes` fields, which it swaps. It
// counts the fields at every depth, and as many more as a packed list could hold.
class Rewriter {
 public:
  using Swap = absl::FunctionRef<absl::Cord(absl::Cord)>;

  Rewriter(const absl::Cord& bytes, int64_t most_fields, Swap swap)
      : next_(bytes.char_begin()), left_(bytes.size()), most_fields_(most_fields), swap_(swap) {}

  bool has_too_many_fields() const { return fields_ > most_fields_; }

  // False if the message is malformed, or as soon as it has too many fields.
  bool Rewrite(const Descriptor& type, absl::Cord& out) {
    while (left_ > 0) {
      uint64_t tag = 0;
      ++fields_;
      if (!ReadVarint(tag) || tag > std::numeric_limits<uint32_t>::max()) return false;
      AppendVarint(tag, out);
      if (!RewriteValue(type, static_cast<uint32_t>(tag), out) || has_too_many_fields())
        return false;
    }
    return true;
  }

 private:
  bool RewriteValue(const Descriptor& type, uint32_t tag, absl::Cord& out) {
    uint64_t number = 0;
    switch (tag & 7) {
      case kVarint:
        if (!ReadVarint(number)) return false;
        AppendVarint(number, out);
        return true;
      case kFixed64:
        return Read(8, out);
      case kFixed32:
        return Read(4, out);
      case kDelimited: {
        absl::Cord contents;
        if (!ReadVarint(number) ||
            !RewriteContents(type.FindFieldByNumber(static_cast<int>(tag >> 3)), number,
                             contents)) {
          return false;
        }
        AppendVarint(contents.size(), out);
        out.Append(std::move(contents));
        return true;
      }
      default:
        return false;
    }
  }

  bool RewriteContents(const FieldDescriptor* field, uint64_t size, absl::Cord& out) {
    if (size > left_) return false;
    if (field != nullptr && field->message_type() != nullptr) {
      const uint64_t after = std::exchange(left_, size) - size;
      if (!Rewrite(*field->message_type(), out)) return false;
      left_ = after;
      return true;
    }
    Read(size, out);
    if (field == nullptr) return true;
    const uint64_t item_bytes = field->type() == FieldDescriptor::TYPE_FIXED64 ? 8 : 1;
    if (field->is_packable()) fields_ += static_cast<int64_t>(size / item_bytes);
    if (field->type() == FieldDescriptor::TYPE_BYTES) out = swap_(std::move(out));
    return true;
  }

  bool ReadVarint(uint64_t& value) {
    for (int i = 0; i < kLongestVarint && left_ > 0; ++i) {
      const auto byte = static_cast<uint8_t>(*next_);
      ++next_;
      --left_;
      value |= uint64_t{byte & 0x7FU} << (7 * i);
      if (byte < 0x80) return true;
    }
    return false;
  }

  bool Read(uint64_t size, absl::Cord& out) {
    if (size > left_) return false;
    left_ -= size;
    if (size > 0) out.Append(absl::Cord::AdvanceAndRead(&next_, size));
    return true;
  }

  absl::Cord::CharIterator next_;
  uint64_t left_;  // In the message that is being read, which may be inside another.
  int64_t fields_ = 0;
  const int64_t most_fields_;
  const Swap swap_;
};

absl::Status MessageTooLarge(size_t bytes) {
  return WithErrorInfo(
      absl::ResourceExhaustedError(
          absl::StrCat("The message takes ", FormatBytes(static_cast<int64_t>(bytes)),
                       ", and one can hold 2 GiB. Put its tensors in buffers, or split the call.")),
      {.reason = "CALL_TOO_LARGE"});
}

}  // namespace

std::string Payloads::Add(absl::Cord contents) {
  contents_.push_back(std::move(contents));
  return absl::StrCat(contents_.size() - 1);
}

absl::Cord Payloads::Of(absl::string_view field) const {
  size_t index = 0;
  return absl::SimpleAtoi(field, &index) && index < contents_.size() ? contents_[index]
                                                                     : absl::Cord();
}

absl::StatusOr<absl::Cord> Encode(const google::protobuf::Message& message,
                                  const Payloads* payloads) {
  if (const size_t size = message.ByteSizeLong(); size > kMaxMessageBytes) {
    return MessageTooLarge(size);
  }
  const absl::Cord plain(message.SerializeAsString());
  if (payloads == nullptr) return plain;

  const auto put_back = [payloads](absl::Cord field) { return payloads->Of(field.Flatten()); };
  absl::Cord bytes;
  if (!Rewriter(plain, kMaxMessageBytes, put_back).Rewrite(*message.GetDescriptor(), bytes)) {
    return Refuse("The ", std::string(message.GetDescriptor()->full_name()), " holds a group.");
  }
  if (bytes.size() > kMaxMessageBytes) return MessageTooLarge(bytes.size());
  return bytes;
}

absl::Status Decode(const absl::Cord& bytes, google::protobuf::Message& message,
                    Payloads* payloads) {
  const auto set_aside = [payloads](absl::Cord contents) {
    return payloads != nullptr ? absl::Cord(payloads->Add(std::move(contents))) : contents;
  };
  Rewriter rewriter(bytes, kMaxFields, set_aside);
  if (absl::Cord rest; rewriter.Rewrite(*message.GetDescriptor(), rest)) {
    const absl::string_view flat = rest.Flatten();
    if (flat.size() <= kMaxMessageBytes &&
        message.ParseFromArray(flat.data(), static_cast<int>(flat.size()))) {
      return absl::OkStatus();
    }
  }
  const std::string type(message.GetDescriptor()->full_name());
  if (rewriter.has_too_many_fields()) {
    return Refuse("The ", type, " has over ", kMaxFields,
                  " fields and list items. Name fewer sessions in a call, and send numbers as a "
                  "tensor's data.");
  }
  return Refuse("The bytes are not an ", type,
                ". Was it encoded with stubs generated from attnd's protos?");
}

}  // namespace attnd::wire
