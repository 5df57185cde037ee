#include "server/rpc/address.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/runtime/status.h"

namespace kernelwire {
namespace {

constexpr absl::string_view kUnixScheme = "unix:";

bool IsLoopback(const std::string& host) {
  in_addr ipv4{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) return ntohl(ipv4.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

absl::Status CheckSocketIsFree(const std::string& address) {
  const absl::string_view path = absl::StripPrefix(address, kUnixScheme);
  sockaddr_un target{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(target.sun_path)) {
    return InvalidArgument("a socket's path must have from 1 to ", sizeof(target.sun_path) - 1,
                           " bytes, but ", Quoted(path), " has ", path.size());
  }
  path.copy(target.sun_path, path.size());
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  const bool taken = connect(probe, reinterpret_cast<sockaddr*>(&target), sizeof(target)) == 0;
  close(probe);
  return taken ? CannotListen(address) : absl::OkStatus();
}

}  // namespace

bool IsUnixAddress(const std::string& address) { return absl::StartsWith(address, kUnixScheme); }

absl::StatusOr<std::string> HostOf(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == 0 || colon == std::string::npos ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > UINT16_MAX) {
    return InvalidArgument(Quoted(address), " is not HOST:PORT");
  }
  return address.substr(0, colon);
}

absl::Status CheckListenAddress(const std::string& address) {
  return IsUnixAddress(address) ? CheckSocketIsFree(address) : HostOf(address).status();
}

bool IsLocal(const std::string& address) {
  return IsUnixAddress(address) || IsLoopback(HostOf(address).value_or(""));
}

absl::Status CannotListen(const std::string& address) {
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", Quoted(address), ": it is in use, or ",
                   IsUnixAddress(address) ? "its folder is missing or not writable"
                                          : "not an address of this machine"));
}

}  // namespace kernelwire
