#ifndef ATTND_KERNELS_TYPES_FILE_DESCRIPTOR_H_
#define ATTND_KERNELS_TYPES_FILE_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace attnd {

// Closes its file when it is destroyed. A negative number is no file.
class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor() {
    if (is_open()) close(number_);
  }

  int get() const { return number_; }
  // The caller must now close it.
  int release() { return std::exchange(number_, -1); }
  bool is_open() const { return number_ >= 0; }

 private:
  int number_;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_FILE_DESCRIPTOR_H_
