// Serves one page of text over HTTP, a request to a connection.
//
// Each connection has a thread, and when there are too many, a new one closes the oldest. So no
// number of idle connections keeps a scrape waiting, as they do in prometheus-cpp's own server.

#ifndef ATTND_SERVER_METRICS_HTTP_PAGE_H_
#define ATTND_SERVER_METRICS_HTTP_PAGE_H_

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/types/file_descriptor.h"
#include "server/acceptor.h"
#include "server/address.h"

namespace attnd {

class HttpPage {
 public:
  // Gives the page's text. It may be called from several threads at once.
  using Render = std::function<std::string()>;

  // Fills in a port of 0, and serves until it is destroyed.
  static absl::StatusOr<std::unique_ptr<HttpPage>> Start(Address& address, std::string path,
                                                         Render render);
  ~HttpPage();

 private:
  struct Connection {
    FileDescriptor socket;
    std::thread thread;
  };

  HttpPage(std::string path, Render render) : path_(std::move(path)), render_(std::move(render)) {}

  void Take(FileDescriptor socket);
  void CloseOldest();
  void Answer(int socket) const;

  const std::string path_;
  const Render render_;
  std::list<Connection>
      connections_;  // Oldest first, ended or not. The acceptor's thread has them.
  Acceptor acceptor_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_METRICS_HTTP_PAGE_H_
