// The readers of .npy and .npz, on bytes that NumPy would never save. Python tests the real files.

#include "client/cli/tensor_file.h"

#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cli/npy.h"
#include "client/cli/npz.h"
#include "common/bytes.h"
#include "gtest/gtest.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

std::string NpyOf(const std::string& header, const std::string& data = "12345678") {
  const std::string version_and_length = {1, 0, static_cast<char>(header.size()), 0};
  return absl::StrCat(cli::kNpyMagic, version_and_length, header, data);
}

std::string NpyShaped(const std::string& shape) {
  return NpyOf(absl::StrCat("{'descr': '>i2', 'fortran_order': True, 'shape': ", shape, ", }\n"));
}

std::string GoodNpz() {
  const TensorView tensor{DType::kFloat32, {2}, AsBytes("12345678")};
  absl::Cord file;
  EXPECT_TRUE(cli::WriteNpz({{"k", tensor}, {"q", tensor}}, [&](const absl::Cord& bytes) {
                file.Append(bytes);
                return absl::OkStatus();
              }).ok());
  return std::string(file);
}

absl::StatusOr<cli::FileTensors> ParseSmall(const std::string& file, uint64_t most_bytes = 1000) {
  return cli::ParseTensorFile(file, "q", most_bytes);
}

TEST(TensorFileTest, ReadsAHeaderAsAnotherWriterSpellsIt) {
  const std::string file = NpyOf(R"({"shape":(1L,2L),"fortran_order":False,"descr":"f4"})");
  ASSERT_OK_AND_ASSIGN(cli::FileTensors tensors, ParseSmall(file));
  EXPECT_EQ(tensors["q"].shape, (Shape{1, 2}));
  EXPECT_EQ(tensors["q"].bytes, AsBytes("12345678"));
}

TEST(TensorFileTest, NamesWhatIsWrongWithAHeader) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {absl::StrCat(cli::kNpyMagic, "\4"), "version 4"},
      {NpyOf("{}"), "damaged header"},
      {NpyOf("{'descr': '<f4"), "damaged header"},
      {NpyShaped("(2 2)"), "damaged header"},
      {NpyShaped("(-4,)"), "damaged header"},
      {NpyShaped("(9223372036854775808,)"), "damaged header"},
      {NpyShaped("(4294967296, 4294967296)"), "overflows"},
      {NpyShaped("(1000000000000,)"), "cut short"}};
  for (const auto& [file, cause] : cases) EXPECT_ERROR(ParseSmall(file), kInvalidArgument, cause);
}

TEST(TensorFileTest, AnArchivesMembersShareOneLimit) {
  const uint64_t member = cli::NpyHeader({DType::kFloat32, {2}}).size() + 8;
  ASSERT_OK(ParseSmall(GoodNpz(), 2 * member));
  EXPECT_ERROR(ParseSmall(GoodNpz(), 2 * member - 1), kInvalidArgument, "unpacks to over");
}

TEST(TensorFileTest, ACutIsRefusedAndAChangedByteGivesWholeTensorsOrNone) {
  std::mt19937 random(1);
  for (const std::string& good : {NpyShaped("(2, 2)"), GoodNpz()}) {
    ASSERT_OK(ParseSmall(good));
    for (size_t size = 0; size < good.size(); ++size) {
      EXPECT_FALSE(ParseSmall(good.substr(0, size)).ok()) << size;
    }
    for (int i = 0; i < 2000; ++i) {
      std::string file = good;
      file[random() % file.size()] = static_cast<char>(random());
      for (const auto& [name, tensor] : ParseSmall(file).value_or(cli::FileTensors())) {
        ASSERT_OK(CheckBytes(name, tensor));
      }
    }
  }
}

}  // namespace
}  // namespace attnd::test
