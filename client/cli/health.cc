#include <curl/curl.h>

#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"

namespace glm_offload::cli {

absl::Status Health(const std::string& http_address, absl::Duration timeout) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> request(curl_easy_init(),
                                                                    curl_easy_cleanup);
  const std::string url = "http://" + http_address + "/readyz";
  curl_easy_setopt(request.get(), CURLOPT_URL, url.c_str());
  // A proxy is set for the Hub, not for this.
  curl_easy_setopt(request.get(), CURLOPT_PROXY, "");
  curl_easy_setopt(request.get(), CURLOPT_TIMEOUT_MS, long{absl::ToInt64Milliseconds(timeout)});
  // The body goes to stdout.
  if (const CURLcode error = curl_easy_perform(request.get())) {
    return absl::UnavailableError(absl::StrCat(url, ": ", curl_easy_strerror(error)));
  }
  long code = 0;
  curl_easy_getinfo(request.get(), CURLINFO_RESPONSE_CODE, &code);
  if (code == 200) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(url, " answered ", code));
}

}  // namespace glm_offload::cli
