#include "server/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <memory>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

constexpr size_t kLongestPath = sizeof(sockaddr_un::sun_path) - 1;

absl::Status CannotListen(const Address& address, absl::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("Cannot listen on ", address.ToString(), ": ", why, "."));
}

absl::Status CannotListen(const Address& address, int error) {
  return CannotListen(address,
                      error == EADDRINUSE
                          ? "it is in use. Stop the other server, or choose another address"
                          : std::generic_category().message(error));
}

sockaddr_un NameOf(const Address& address) {
  sockaddr_un name{.sun_family = AF_UNIX};
  address.path.copy(name.sun_path, kLongestPath);
  return name;
}

// A socket that nothing answers on was left by a crash, and may be replaced.
absl::Status CheckSocketIsFree(const Address& address) {
  struct stat file {};
  if (stat(address.path.c_str(), &file) != 0) return absl::OkStatus();
  if (!S_ISSOCK(file.st_mode)) return CannotListen(address, "the file there is not a socket");

  const sockaddr_un name = NameOf(address);
  const FileDescriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) == 0 ||
      errno == EAGAIN) {
    return CannotListen(address, EADDRINUSE);
  }
  return errno == ECONNREFUSED ? absl::OkStatus() : CannotListen(address, errno);
}

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Resolved> Resolve(const Address& address) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.host, "["), "]"));
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found)) {
    return CannotListen(address, gai_strerror(error));
  }
  return Resolved(found, freeaddrinfo);
}

bool IsLoopback(const addrinfo& where) {
  if (where.ai_family == AF_INET6) {
    const in6_addr& host = reinterpret_cast<const sockaddr_in6*>(where.ai_addr)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(&host) ||
           (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET);
  }
  return ntohl(reinterpret_cast<const sockaddr_in*>(where.ai_addr)->sin_addr.s_addr) >> 24 ==
         IN_LOOPBACKNET;
}

// Binds a socket to each of the name's addresses, all with the same port.
absl::StatusOr<std::vector<FileDescriptor>> BindPort(Address& address) {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  ATTND_ASSIGN_OR_RETURN(const Resolved found, Resolve(address));
  std::vector<FileDescriptor> sockets;
  std::set<std::string> tried;  // A hosts file may give an address twice.
  int error = 0;
  for (addrinfo* where = found.get(); where != nullptr; where = where->ai_next) {
    if (!tried.emplace(reinterpret_cast<char*>(where->ai_addr), where->ai_addrlen).second) continue;
    in_port_t& port = reinterpret_cast<sockaddr_in*>(where->ai_addr)->sin_port;
    port = htons(address.port);
    FileDescriptor bound(socket(where->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    const int off = 0;
    if (where->ai_family == AF_INET6 && bound.is_open()) {
      setsockopt(bound.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    }
    if (!bound.is_open() ||
        setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
        bind(bound.get(), where->ai_addr, where->ai_addrlen) != 0 ||
        getsockname(bound.get(), where->ai_addr, &where->ai_addrlen) != 0) {
      // A name may have an IPv6 address on a machine without IPv6, so one that binds is enough.
      error = errno;
      if (error == EADDRINUSE) return CannotListen(address, error);
      continue;
    }
    address.port = ntohs(port);
    sockets.push_back(std::move(bound));
  }
  if (sockets.empty()) return CannotListen(address, error);
  return sockets;
}

absl::StatusOr<std::vector<FileDescriptor>> BindPath(const Address& address) {
  ATTND_RETURN_IF_ERROR(CheckSocketIsFree(address));
  unlink(address.path.c_str());
  std::vector<FileDescriptor> sockets;
  const int bound = sockets.emplace_back(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
  const sockaddr_un name = NameOf(address);
  if (bound < 0 || bind(bound, reinterpret_cast<const sockaddr*>(&name), sizeof(name)) != 0) {
    return CannotListen(address, errno);
  }
  return sockets;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(absl::string_view text) {
  if (absl::string_view path = text; absl::ConsumePrefix(&path, "unix:")) {
    if (absl::StartsWith(path, "///")) path.remove_prefix(2);
    if (path.empty() || path.size() > kLongestPath) {
      return Refuse(Quoted(text), " must have a path of 1 to ", kLongestPath, " bytes.");
    }
    return Address{.path = std::string(path)};
  }
  const size_t colon = text.rfind(':');
  Address address{.host = std::string(text.substr(0, colon))};
  if (colon == absl::string_view::npos || address.host.empty() ||
      (absl::StrContains(address.host, ':') && address.host.front() != '[') ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return Refuse(Quoted(text), " is not an address. Write HOST:PORT, such as 127.0.0.1:8471 or ",
                  "[::1]:8471, or unix:PATH.");
  }
  return address;
}

std::string Address::ToString() const {
  return is_unix() ? absl::StrCat("unix:", path) : absl::StrCat(host, ":", port);
}

bool IsOnThisHostOnly(const Address& address) {
  if (address.is_unix()) return true;
  const absl::StatusOr<Resolved> found = Resolve(address);
  if (!found.ok()) return false;
  for (const addrinfo* where = found->get(); where != nullptr; where = where->ai_next) {
    if (!IsLoopback(*where)) return false;
  }
  return true;
}

absl::Status CheckAddressIsFree(const Address& address) {
  Address copy = address;
  return address.is_unix() ? CheckSocketIsFree(address) : BindPort(copy).status();
}

absl::Status ListenOn(Address& address, std::vector<FileDescriptor>& sockets) {
  ATTND_ASSIGN_OR_RETURN(std::vector<FileDescriptor> bound,
                         address.is_unix() ? BindPath(address) : BindPort(address));
  for (FileDescriptor& socket : bound) {
    if (listen(socket.get(), SOMAXCONN) != 0) return CannotListen(address, errno);
    sockets.push_back(std::move(socket));
  }
  return absl::OkStatus();
}

}  // namespace attnd
