// Device memory for a test, all of it NaN until it is written.

#ifndef ATTND_TESTS_KERNELS_ARENA_H_
#define ATTND_TESTS_KERNELS_ARENA_H_

#include <memory>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/backend.h"
#include "kernels/convert.h"

namespace attnd::kernel_test {

inline void ExpectOk(const absl::Status& status) { EXPECT_TRUE(status.ok()) << status; }

// Its memory lasts as long as it does. Each tensor is an allocation of its own exact size, so that
// a memory checker sees any overrun.
class Arena {
 public:
  explicit Arena(Backend& backend) : backend_(backend) {}

  std::byte* Nans(int64_t bytes) {
    constexpr uint8_t kNanByte = 0xff;
    std::byte* memory =
        held_.emplace_back(backend_.Allocate(MemoryKind::kDevice, bytes).value()).get();
    ExpectOk(backend_.Fill(Lane::kCompute, memory, kNanByte, bytes));
    return memory;
  }

  template <typename Byte>
  std::byte* Put(const std::vector<Byte>& bytes) {
    std::byte* memory = Nans(std::ssize(bytes));
    CopyNow(memory, reinterpret_cast<const std::byte*>(bytes.data()), std::ssize(bytes));
    return memory;
  }

  std::byte* Put(const std::vector<float>& values, DType dtype) {
    std::vector<std::byte> bytes(values.size() * SizeOf(dtype));
    FromFloats(values.data(), std::ssize(values), dtype, bytes.data());
    return Put(bytes);
  }

  std::vector<float> Get(const void* memory, int64_t count, DType dtype) {
    std::vector<std::byte> bytes(count * SizeOf(dtype));
    CopyNow(bytes.data(), static_cast<const std::byte*>(memory), std::ssize(bytes));
    std::vector<float> values(count);
    ToFloats(dtype, bytes.data(), count, values.data());
    return values;
  }

  void CopyNow(std::byte* to, const std::byte* from, int64_t bytes) {
    const std::unique_ptr<Event> done = backend_.NewEvent().value();
    ExpectOk(backend_.Copy(Lane::kCompute, to, from, bytes));
    ExpectOk(backend_.Record(Lane::kCompute, *done));
    ExpectOk(done->Wait());
  }

 private:
  Backend& backend_;
  std::vector<Memory> held_;
};

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_ARENA_H_
