#pragma once

#include <string>

namespace gradwire {

// These are the flags that say who may connect. docs/security.md explains them.
struct AccessOptions {
  std::string token_file;
  std::string tls_ca;
  std::string tls_cert;
  std::string tls_key;
  bool insecure = false;
  bool plaintext = false;
};

}  // namespace gradwire
