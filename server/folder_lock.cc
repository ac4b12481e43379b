#include "server/folder_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>

#include "absl/memory/memory.h"

namespace attnd {
namespace {

struct LockedFolders {
  std::mutex mutex;
  std::set<int> descriptors;
};

LockedFolders& AllLockedFolders();

// Each descriptor gets a harmless stand-in, since the child's FolderLock may yet close it.
void DisownFoldersInChild() {
  const int stand_in = open("/", O_PATH | O_CLOEXEC);
  for (const int descriptor : AllLockedFolders().descriptors) dup3(stand_in, descriptor, O_CLOEXEC);
  close(stand_in);
  AllLockedFolders().mutex.unlock();
}

LockedFolders& AllLockedFolders() {
  static auto* const all = [] {
    pthread_atfork([] { AllLockedFolders().mutex.lock(); },
                   [] { AllLockedFolders().mutex.unlock(); }, DisownFoldersInChild);
    return new LockedFolders();
  }();
  return *all;
}

}  // namespace

std::unique_ptr<FolderLock> FolderLock::Take(const std::string& path) {
  const std::lock_guard lock(AllLockedFolders().mutex);
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    const int error = errno;
    close(descriptor);
    errno = error;
    return nullptr;
  }
  AllLockedFolders().descriptors.insert(descriptor);
  return absl::WrapUnique(new FolderLock(descriptor));
}

FolderLock::~FolderLock() {
  const std::lock_guard lock(AllLockedFolders().mutex);
  AllLockedFolders().descriptors.erase(descriptor_);
  close(descriptor_);
}

void FolderLock::Release() const { flock(descriptor_, LOCK_UN); }

}  // namespace attnd
