// What the libFuzzer targets share.

#ifndef ATTND_TESTS_FUZZ_FUZZER_H_
#define ATTND_TESTS_FUZZ_FUZZER_H_

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "absl/strings/string_view.h"

namespace attnd::test {

// Each target defines this.
void Fuzz(absl::string_view input);

inline void Require(bool holds, absl::string_view promise) {
  if (holds) return;
  std::cerr << "Broken promise: " << promise << "\n";
  std::abort();
}

}  // namespace attnd::test

// NOLINTNEXTLINE(misc-definitions-in-headers): a target is one file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attnd::test::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}

#endif  // ATTND_TESTS_FUZZ_FUZZER_H_
