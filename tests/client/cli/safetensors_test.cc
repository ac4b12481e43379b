#include "client/cli/safetensors.h"

#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

using cli::ParseSafetensors;

std::string File(const std::string& header, const std::string& data = "12345678") {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

std::string Entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return absl::StrCat("\"", name, R"(": {"dtype": ")", dtype, R"(", "shape": )", shape,
                      R"(, "data_offsets": )", offsets, "}");
}

std::string FileOf(const std::string& entries) { return File(absl::StrCat("{", entries, "}")); }

std::string GoodFile() {
  return FileOf(absl::StrCat(
      Entry("b", "BF16", "[1, 2]", "[0, 4]"), ",", R"("__metadata__": {"format": "pt"},)",
      Entry("none", "F32", "[0, 3]", "[4, 4]"), ",", Entry("a", "I32", "[]", "[4, 8]")));
}

TEST(SafetensorsTest, ReadsTensorsInAnyOrderBesideMetadata) {
  const std::string file = GoodFile();
  ASSERT_OK_AND_ASSIGN(cli::FileTensors tensors, ParseSafetensors(file));
  EXPECT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors["b"].dtype, DType::kBFloat16);
  EXPECT_EQ(tensors["b"].shape, (Shape{1, 2}));
  EXPECT_EQ(tensors["a"].bytes[0], std::byte{'5'});
}

TEST(SafetensorsTest, WritesAnAlignedHeader) {
  const std::string data = "1234";
  const std::string header = cli::SafetensorsHeader(
      {{"out", {DType::kFloat16, {2}, {reinterpret_cast<const std::byte*>(data.data()), 4}}}});
  EXPECT_EQ(header, File(R"({"out":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}})", ""));
  EXPECT_EQ(header.size() % 8, 0);
}

TEST(SafetensorsTest, NamesWhatIsWrongWithADamagedFile) {
  const std::string whole = Entry("q", "F32", "[2]", "[0, 8]");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "not a safetensors file"},
      {"PK\3\4 a torch.save archive", "not a safetensors file"},
      {std::string(8, '\xFF') + "{}", "header claims"},
      {File("{\"q\": "), "not valid JSON"},
      {File("{\"\xFF\": 1}"), "not valid JSON"},
      {FileOf("\"q\": " + std::string(100'000, '[') + std::string(100'000, ']')), "has no dtype"},
      {FileOf(whole + "," + whole), "names \"q\" twice"},
      {FileOf(Entry("q", "C64", "[1]", "[0, 8]")), "has the dtype \"C64\""},
      {FileOf(Entry("q", "F32", "[-2]", "[0, 8]")), "no valid shape"},
      {FileOf(Entry("q", "F32", "[2.0]", "[0, 8]")), "no valid shape"},
      {FileOf(Entry("q", "F32", "[18446744073709551615]", "[0, 8]")), "no valid shape"},
      {FileOf(Entry("q", "F32", "[4611686018427387906]", "[0, 8]")), "tensor \"q\""},
      {FileOf(Entry("q", "F32", "[3]", "[0, 8]")), "tensor \"q\""},
      {FileOf(Entry("q", "F32", "[2]", "[8, 0]")), "no valid data_offsets"},
      {FileOf(Entry("q", "F32", "[3]", "[0, 12]")), "cut short"},
      {FileOf(Entry("q", "F32", "[1]", "[0, 4]")), "4 bytes after its last tensor"},
      {FileOf(whole + "," + Entry("k", "F32", "[1]", "[4, 8]")), "overlap"}};
  for (const auto& [file, cause] : cases) {
    EXPECT_ERROR(ParseSafetensors(file), kInvalidArgument, cause);
  }
}

TEST(SafetensorsTest, NoCutOrChangedByteLeadsOutsideTheFile) {
  const std::string good = GoodFile();
  for (size_t size = 0; size < good.size(); ++size) {
    EXPECT_FALSE(ParseSafetensors(good.substr(0, size)).ok()) << size;
  }
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    std::string file = good;
    file[random() % file.size()] = "0123456789-,[]{}\"\xFF"[random() % 18];
    const auto* end = reinterpret_cast<const std::byte*>(file.data() + file.size());
    for (const auto& [name, tensor] : ParseSafetensors(file).value_or(cli::FileTensors())) {
      if (tensor.storage != nullptr) continue;
      ASSERT_TRUE(tensor.bytes.begin() >= end - file.size() && tensor.bytes.end() <= end);
    }
  }
}

}  // namespace
}  // namespace attnd::test
