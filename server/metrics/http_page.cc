#include "server/metrics/http_page.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

constexpr size_t kMostConnections = 32;
static_assert(kMostConnections < Acceptor::kFilesLeftByClients - Acceptor::kFilesLeftByScrapes,
              "A scrape must find a file even when clients' connections have all that they may.");
constexpr size_t kLongestRequest = 32 << 10;

// Up to the blank line that ends its headers. Empty if that doesn't come.
std::string ReadRequest(int socket) {
  std::string request;
  std::array<char, 4096> block{};
  while (!absl::StrContains(request, "\n\r\n") && !absl::StrContains(request, "\n\n")) {
    const ssize_t got = recv(socket, block.data(), block.size(), 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0 || request.size() > kLongestRequest) return "";
    request.append(block.data(), got);
  }
  return request;
}

void SendAll(int socket, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    if (sent > 0) bytes.remove_prefix(sent);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpPage>> HttpPage::Start(Address& address, std::string path,
                                                          Render render) {
  auto page = absl::WrapUnique(new HttpPage(std::move(path), std::move(render)));
  ATTND_RETURN_IF_ERROR(page->acceptor_.Listen(address));
  ATTND_RETURN_IF_ERROR(page->acceptor_.Start(
      Acceptor::kFilesLeftByScrapes,
      [&self = *page](FileDescriptor socket) { self.Take(std::move(socket)); }));
  return page;
}

HttpPage::~HttpPage() {
  acceptor_.Stop();
  while (!connections_.empty()) CloseOldest();
}

void HttpPage::Take(FileDescriptor socket) {
  if (connections_.size() == kMostConnections) CloseOldest();
  try {
    std::thread thread([this, number = socket.get()] {
      Answer(number);
      shutdown(number, SHUT_WR);
    });
    connections_.push_back({std::move(socket), std::move(thread)});
  } catch (const std::system_error&) {
    return;  // The system has no thread to give, and the client will try again.
  }
}

void HttpPage::CloseOldest() {
  shutdown(connections_.front().socket.get(), SHUT_RDWR);
  connections_.front().thread.join();
  connections_.pop_front();
}

void HttpPage::Answer(int socket) const {
  const std::string request = ReadRequest(socket);
  const std::vector<absl::string_view> words = absl::StrSplit(request, absl::MaxSplits(' ', 2));
  if (words.size() < 3) return;
  const absl::string_view method = words[0];
  const bool is_found =
      (method == "GET" || method == "HEAD") && words[1].substr(0, words[1].find('?')) == path_;
  const std::string body = is_found ? render_() : absl::StrCat("There is only GET ", path_, ".\n");
  SendAll(socket, absl::StrCat("HTTP/1.1 ", is_found ? "200 OK" : "404 Not Found",
                               "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
                               "\r\nConnection: close\r\nContent-Length: ",
                               body.size(), "\r\n\r\n", method == "HEAD" ? "" : body));
}

}  // namespace attnd
