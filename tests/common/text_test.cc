#include "common/text.h"

#include <string>

#include "common/printable.h"
#include "gtest/gtest.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

TEST(TextTest, ReadsSizesAsPeopleWriteThem) {
  EXPECT_EQ(ParseBytes("4096").value_or(-1), 4096);
  EXPECT_EQ(ParseBytes("512MiB").value_or(-1), 512 * kMiB);
  EXPECT_EQ(ParseBytes("1.5 gib").value_or(-1), 1536 * kMiB);
  EXPECT_EQ(ParseBytes("8GB").value_or(-1), 8'000'000'000);
}

TEST(TextTest, RefusesWhatIsNoSizeOrCouldBeEitherOfTwo) {
  for (const char* text : {"", "GiB", "-1", "8G", "1.2.3MiB", "1e9", "99999999TiB", "1,5GiB"}) {
    EXPECT_ERROR(ParseBytes(text), kInvalidArgument, "is not a size") << text;
  }
}

TEST(TextTest, WritesSizesInTheLargestUnitThatFits) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1536 * kMiB), "1.5 GiB");
}

TEST(TextTest, QuotedTextIsShortAndPrintable) {
  EXPECT_EQ(Quoted("a\n\xff"), R"("a\n\xff")");
  EXPECT_EQ(Quoted(std::string(10'000, 'x')), '"' + std::string(128, 'x') + "...\"");
}

TEST(TextTest, PrintableTextKeepsAnyLanguageButNothingThatATerminalObeys) {
  EXPECT_EQ(Printable("naïve 会话 🙂 %s {}"), "naïve 会话 🙂 %s {}");
  EXPECT_EQ(Printable("a\n\x1b[2J\x7f\xc2\x9b"), R"(a\x0a\x1b[2J\x7f\xc2\x9b)");
  EXPECT_EQ(Printable("\xe2\x80\xa8"), R"(\xe2\x80\xa8)");
  // Overlong, a surrogate, beyond Unicode, and cut short.
  EXPECT_EQ(Printable("\xc0\xaf\xed\xa0\x80\xf4\x90\x80\x80\xe4\xbc"),
            R"(\xc0\xaf\xed\xa0\x80\xf4\x90\x80\x80\xe4\xbc)");
  EXPECT_EQ(PrintableInQuotes("\"\\\n"), R"("\"\\\\x0a")");
}

}  // namespace
}  // namespace attnd::test
