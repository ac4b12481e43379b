#include "server/storage/catalogue.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"
#include "kernels/types/file_descriptor.h"
#include "server/engine/page_files.h"

namespace attnd {
namespace {

constexpr int64_t kFolderFormat = 2;
constexpr char kSchema[] = R"(
  BEGIN;
  CREATE TABLE sessions(id TEXT PRIMARY KEY, checkpoint BLOB NOT NULL, checksum INTEGER NOT NULL);
  CREATE TABLE pages(slot INTEGER PRIMARY KEY, checksum INTEGER NOT NULL);
  CREATE TABLE stops(id TEXT PRIMARY KEY, unclaimed_seconds INTEGER);
  PRAGMA user_version = 2;
  COMMIT)";

int64_t ChecksumOfRow(const Catalogue::Row& row) {
  return static_cast<int64_t>(XXH3_64bits_withSeed(row.checkpoint.data(), row.checkpoint.size(),
                                                   XXH3_64bits(row.id.data(), row.id.size())));
}

}  // namespace

class Catalogue::Statement {
 public:
  struct Blob {
    const std::string& bytes;
  };

  Statement(Catalogue& catalogue, const char* sql) : catalogue_(catalogue) {
    if (sqlite3_prepare_v2(catalogue.database_, sql, -1, &statement_, nullptr) != SQLITE_OK) {
      prepared_ = catalogue.Failure();
    }
  }
  Statement(const Statement&) = delete;
  ~Statement() { sqlite3_finalize(statement_); }

  template <typename... Values>
  absl::Status Run(const Values&... values) {
    ATTND_RETURN_IF_ERROR(Start(values...));
    return sqlite3_step(statement_) == SQLITE_DONE ? absl::OkStatus() : catalogue_.Failure();
  }

  template <typename... Values>
  absl::Status ForEachRow(absl::FunctionRef<void(const Statement&)> visit,
                          const Values&... values) {
    ATTND_RETURN_IF_ERROR(Start(values...));
    int code = SQLITE_OK;
    while ((code = sqlite3_step(statement_)) == SQLITE_ROW) visit(*this);
    return code == SQLITE_DONE ? absl::OkStatus() : catalogue_.Failure();
  }

  bool IsNull(int column) const { return sqlite3_column_type(statement_, column) == SQLITE_NULL; }
  int64_t Number(int column) const { return sqlite3_column_int64(statement_, column); }
  std::string Bytes(int column) const {
    const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {bytes, bytes + sqlite3_column_bytes(statement_, column)};
  }
  // From the columns id, checkpoint and checksum.
  Row Session() const {
    Row row{Bytes(0), Bytes(1)};
    row.is_intact = ChecksumOfRow(row) == Number(2);
    return row;
  }

 private:
  template <typename... Values>
  absl::Status Start(const Values&... values) {
    ATTND_RETURN_IF_ERROR(prepared_);
    sqlite3_reset(statement_);
    [[maybe_unused]] int index = 0;
    return (... && (Bind(++index, values) == SQLITE_OK)) ? absl::OkStatus() : catalogue_.Failure();
  }

  int Bind(int index, std::optional<int64_t> number) {
    return number ? sqlite3_bind_int64(statement_, index, *number)
                  : sqlite3_bind_null(statement_, index);
  }
  int Bind(int index, const std::string& text) {
    return sqlite3_bind_text64(statement_, index, text.data(), text.size(), nullptr, SQLITE_UTF8);
  }
  int Bind(int index, Blob blob) {
    return sqlite3_bind_blob64(statement_, index, blob.bytes.data(), blob.bytes.size(), nullptr);
  }

  Catalogue& catalogue_;
  sqlite3_stmt* statement_ = nullptr;
  absl::Status prepared_;
};

absl::StatusOr<std::unique_ptr<Catalogue>> Catalogue::Open(const std::filesystem::path& folder) {
  auto catalogue = absl::WrapUnique(new Catalogue(folder / kFileName));
  ATTND_RETURN_IF_ERROR(catalogue->SetUp());
  return catalogue;
}

Catalogue::~Catalogue() { sqlite3_close(database_); }

absl::Status Catalogue::SetUp() {
  // SQLite would let others read a file that it made. Its log gets this one's permissions.
  const int flags = O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
  if (!FileDescriptor(open(file_.c_str(), flags, S_IRUSR | S_IWUSR)).is_open()) {
    const std::string cause = std::generic_category().message(errno);
    return DiskFailed("open " + file_.string(), cause);
  }
  // A relative path that began with "file:" would be taken for a URI.
  const std::filesystem::path path = "." / file_;
  if (sqlite3_open_v2(path.c_str(), &database_, SQLITE_OPEN_READWRITE, nullptr) != SQLITE_OK) {
    return Failure();
  }
  ATTND_RETURN_IF_ERROR(Execute(
      "PRAGMA locking_mode = EXCLUSIVE; PRAGMA temp_store = MEMORY; PRAGMA synchronous = FULL"));
  ATTND_ASSIGN_OR_RETURN(const int64_t format, NumberOf("PRAGMA user_version"));
  if (format != 0 && format != kFolderFormat) {
    return absl::FailedPreconditionError(
        absl::StrCat(file_.string(), " has format ", format, ", and this server reads format ",
                     kFolderFormat, ". Is it from a newer server?"));
  }
  ATTND_RETURN_IF_ERROR(Execute("PRAGMA journal_mode = WAL"));
  return format == 0 ? Execute(kSchema) : absl::OkStatus();
}

absl::StatusOr<Catalogue::Contents> Catalogue::Read() {
  Contents contents;
  ATTND_RETURN_IF_ERROR(
      Statement(*this, "SELECT id, checkpoint, checksum FROM sessions")
          .ForEachRow([&](const Statement& read) { contents.sessions.push_back(read.Session()); }));
  ATTND_RETURN_IF_ERROR(
      Statement(*this, "SELECT slot, checksum FROM pages").ForEachRow([&](const Statement& read) {
        contents.checksums[read.Number(0)] = read.Number(1);
      }));
  ATTND_RETURN_IF_ERROR(Statement(*this, "SELECT id, unclaimed_seconds FROM stops")
                            .ForEachRow([&](const Statement& read) {
                              Stop& stop = contents.stops[read.Bytes(0)];
                              if (!read.IsNull(1)) stop = {absl::Seconds(read.Number(1))};
                            }));
  return contents;
}

absl::StatusOr<Catalogue::Row> Catalogue::ReadSession(const std::string& id) {
  Row row{.is_intact = false};
  ATTND_RETURN_IF_ERROR(
      Statement(*this, "SELECT id, checkpoint, checksum FROM sessions WHERE id = ?")
          .ForEachRow([&](const Statement& read) { row = read.Session(); }, id));
  return row;
}

absl::Status Catalogue::Commit(const Change& change, FreeRoom free_room) {
  for (;;) {
    absl::Status applied = Apply(change);
    if (applied.ok()) return applied;
    sqlite3_exec(database_, "ROLLBACK", nullptr, nullptr, nullptr);  // It may have by itself.
    if (!is_disk_full_ || !free_room()) return applied;
  }
}

absl::Status Catalogue::Apply(const Change& change) {
  ATTND_RETURN_IF_ERROR(Execute("BEGIN"));
  if (change.always_writes) {
    ATTND_RETURN_IF_ERROR(Execute(absl::StrCat("PRAGMA user_version = ", kFolderFormat).c_str()));
  }
  if (change.clears_stops) ATTND_RETURN_IF_ERROR(Execute("DELETE FROM stops"));
  Statement remove(*this, "DELETE FROM sessions WHERE id = ?");
  for (const std::string& id : change.removed) ATTND_RETURN_IF_ERROR(remove.Run(id));
  // The row of a page that has gone stays until another page covers it.
  Statement cover(*this, "DELETE FROM pages WHERE slot >= ? AND slot < ?");
  Statement add_page(*this, "INSERT INTO pages VALUES (?, ?)");
  for (const auto [slot, bytes, checksum] : change.pages) {
    ATTND_RETURN_IF_ERROR(cover.Run(slot, slot + bytes));
    ATTND_RETURN_IF_ERROR(add_page.Run(slot, static_cast<int64_t>(checksum)));
  }
  Statement add_session(*this, "REPLACE INTO sessions VALUES (?, ?, ?)");
  for (const Row& row : change.sessions) {
    ATTND_RETURN_IF_ERROR(
        add_session.Run(row.id, Statement::Blob{row.checkpoint}, ChecksumOfRow(row)));
  }
  Statement add_stop(*this, "REPLACE INTO stops VALUES (?, ?)");
  for (const auto& [id, stop] : change.stops) {
    std::optional<int64_t> seconds;
    if (stop.unclaimed_for) seconds = absl::ToInt64Seconds(*stop.unclaimed_for);
    ATTND_RETURN_IF_ERROR(add_stop.Run(id, seconds));
  }
  return Execute("COMMIT");
}

absl::Status Catalogue::Execute(const char* sql) {
  return sqlite3_exec(database_, sql, nullptr, nullptr, nullptr) == SQLITE_OK ? absl::OkStatus()
                                                                              : Failure();
}

absl::StatusOr<int64_t> Catalogue::NumberOf(const char* sql) {
  int64_t number = 0;
  ATTND_RETURN_IF_ERROR(
      Statement(*this, sql).ForEachRow([&](const Statement& read) { number = read.Number(0); }));
  return number;
}

absl::Status Catalogue::Failure() {
  const int code = sqlite3_errcode(database_);
  const int error = code == SQLITE_IOERR ? sqlite3_system_errno(database_) : 0;
  is_disk_full_ = code == SQLITE_FULL || error == ENOSPC || error == EDQUOT;
  return DiskFailed("use " + file_.string(), error != 0 ? std::generic_category().message(error)
                                                        : sqlite3_errmsg(database_));
}

}  // namespace attnd
