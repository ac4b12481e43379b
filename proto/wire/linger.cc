#include "proto/wire/linger.h"

#include <atomic>
#include <chrono>
#include <thread>

namespace attnd::wire {
namespace {

// Long enough for a video step, or for a model's layer between two steps.
constexpr std::chrono::milliseconds kLingering(2);
constexpr unsigned kCoresForEachLingerer = 4;

}  // namespace

bool Linger(absl::FunctionRef<bool()> is_ready) {
  static const unsigned most = std::thread::hardware_concurrency() / kCoresForEachLingerer;
  static std::atomic<unsigned> lingerers = 0;
  bool ready = false;
  if (++lingerers <= most) {
    const auto end = std::chrono::steady_clock::now() + kLingering;
    while (!(ready = is_ready()) && std::chrono::steady_clock::now() < end) {
      std::this_thread::yield();
    }
  }
  --lingerers;
  return ready;
}

}  // namespace attnd::wire
