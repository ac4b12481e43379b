// Keeps other servers out of a folder. A forked child doesn't share the lock, so a worker that
// outlives its crashed parent keeps no one out.

#ifndef ATTND_SERVER_FOLDER_LOCK_H_
#define ATTND_SERVER_FOLDER_LOCK_H_

#include <memory>
#include <string>

namespace attnd {

class FolderLock {
 public:
  // Null, with errno set, if it fails: to EWOULDBLOCK if another has the folder.
  static std::unique_ptr<FolderLock> Take(const std::string& path);
  FolderLock(const FolderLock&) = delete;
  ~FolderLock();

  int descriptor() const { return descriptor_; }
  void Release() const;

 private:
  explicit FolderLock(int descriptor) : descriptor_(descriptor) {}

  const int descriptor_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_FOLDER_LOCK_H_
