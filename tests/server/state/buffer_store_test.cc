#include "server/state/buffer_store.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/status.h"
#include "tests/support/time.h"

namespace attnd::test {
namespace {

class BufferStoreTest : public testing::Test {
 protected:
  std::string Create(int64_t size, MemoryKind kind = MemoryKind::kDevice) {
    return store_.Create(size, kind).value().get().id;
  }

  LazyGpu gpu_;
  FakeClock clock_;
  BufferStore store_{gpu_,
                     {.replica = "test",
                      .default_ttl = absl::Seconds(10),
                      .max_buffers = 3,
                      .max_device_bytes = 4 * LazyGpu::kPageBytes,
                      .max_host_bytes = 8 * kKiB},
                     clock_.AsClock()};
};

TEST_F(BufferStoreTest, EachLocationHasItsLimitInWholePages) {
  const std::string first = Create(2 * LazyGpu::kPageBytes + 1);
  const absl::Status full = store_.Create(LazyGpu::kPageBytes + 1, MemoryKind::kDevice).status();
  EXPECT_ERROR(full, kResourceExhausted, "--device-buffer-bytes");
  EXPECT_EQ(GetErrorInfo(full).metadata["free_bytes"], std::to_string(LazyGpu::kPageBytes));
  EXPECT_ERROR(store_.Create(8 * kKiB + 1, MemoryKind::kPinnedHost), kResourceExhausted,
               "--host-buffer-bytes");
  Create(1, MemoryKind::kPinnedHost);
  Create(1);
  EXPECT_ERROR(store_.Create(1, MemoryKind::kPinnedHost), kResourceExhausted, "--max-buffers");

  EXPECT_ERROR(store_.Delete({first, "test.0"}), kNotFound, "no buffer \"test.0\"");
  EXPECT_ERROR(store_.Delete({first, first}), kInvalidArgument, "named twice");
  ASSERT_OK(store_.Delete({first}));
  const BufferUsage usage = store_.Usage();
  EXPECT_EQ(usage.buffers, 2);
  EXPECT_EQ(usage.device_bytes, LazyGpu::kPageBytes);
  EXPECT_EQ(usage.host_bytes, 4 * kKiB);
}

TEST_F(BufferStoreTest, BadSizesAndRangesAreRefused) {
  constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
  for (const int64_t size : {int64_t{0}, int64_t{-1}, kLargest}) {
    EXPECT_ERROR(store_.Create(size, MemoryKind::kDevice), kInvalidArgument, "size is");
  }
  EXPECT_ERROR(store_.Create(1, MemoryKind::kDevice, absl::ZeroDuration()), kInvalidArgument,
               "ttl");
  ASSERT_OK_AND_ASSIGN(const BufferLease buffer, store_.Create(100, MemoryKind::kDevice));
  EXPECT_OK(buffer.get().At("x", 100, 0));
  using Range = std::pair<int64_t, int64_t>;
  for (const auto& [offset, bytes] : {Range{1, 100}, Range{-1, 1}, Range{101, 0}, Range{0, -1},
                                      Range{kLargest, kLargest}, Range{-kLargest - 1, 1}}) {
    EXPECT_ERROR(buffer.get().At("x", offset, bytes), kInvalidArgument, "offsets 0 to 100");
  }
}

TEST_F(BufferStoreTest, UseAndLeasesPutOffExpiry) {
  const std::string idle = Create(1);
  const std::string used = Create(1);
  std::optional<BufferLease> leased = store_.Create(1, MemoryKind::kDevice).value();
  clock_.Advance(absl::Seconds(9));
  ASSERT_OK(store_.Lease(used));
  clock_.Advance(absl::Seconds(1));
  EXPECT_EQ(GetErrorInfo(store_.Lease(idle).status()).metadata["buffer_id"], idle);
  EXPECT_EQ(store_.Usage().buffers, 2);
  clock_.Advance(absl::Hours(1));
  leased.reset();
  EXPECT_EQ(store_.Usage().buffers, 1);
  clock_.Advance(absl::Seconds(10));
  EXPECT_EQ(store_.Usage().device_bytes, 0);
  EXPECT_EQ(store_.Usage().expired_buffers, 3);
}

TEST_F(BufferStoreTest, NoOneCanResizeABuffersFile) {
  ASSERT_OK_AND_ASSIGN(const BufferLease buffer, store_.Create(10, MemoryKind::kPinnedHost));
  for (const int64_t size : {int64_t{0}, kMiB}) {
    EXPECT_NE(ftruncate(buffer.get().shared.file.get(), size), 0);
  }
}

}  // namespace
}  // namespace attnd::test
