// One HTTP exchange. Redirects and retries are the caller's business.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace glm_offload {

struct HttpRequest {
  std::string url;
  bool head_only = false;
  std::vector<std::string> headers;  // "Name: value"
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // By lower-case name.
  std::string redirect_url;                    // Absolute.

  // Empty if it is absent.
  std::string Header(const std::string& name) const;
};

// Returns false to hang up, which is no error.
using BodyReader = absl::FunctionRef<bool(absl::string_view)>;

class HttpTransport {
 public:
  virtual ~HttpTransport() = default;

  // Sets the status and headers before it calls `read_body`. kUnavailable means that another try
  // may succeed. Errors do not quote the URL, which may be signed. Thread-safe.
  virtual absl::Status Send(const HttpRequest& request, HttpResponse& response,
                            BodyReader read_body) = 0;
};

// Keeps connections open between requests, and honours the usual proxy variables.
std::unique_ptr<HttpTransport> MakeCurlTransport(absl::Duration stall_timeout,
                                                 const std::string& ca_file);

// "scheme://host:port" in lower case, for an http or https URL.
absl::StatusOr<std::string> OriginOf(const std::string& url);

// Percent-encodes one segment of a path.
std::string UrlEscape(absl::string_view segment);

}  // namespace glm_offload
