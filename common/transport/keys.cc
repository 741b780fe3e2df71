#include "common/transport/keys.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <cerrno>
#include <new>

#include "common/base/fingerprint.h"
#include "common/base/machine.h"

namespace gradwire {
namespace {

const unsigned char* In(absl::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

unsigned char* Out(std::string& bytes) { return reinterpret_cast<unsigned char*>(bytes.data()); }

}  // namespace

absl::StatusOr<std::string> KeyOfToken(const std::string& token) {
  constexpr size_t kLongToken = 32;
  constexpr absl::string_view kSalt = "gradwire job key 1";
  if (token.size() >= kLongToken) return Sign(token, kSalt);
  constexpr uint64_t kCost = 1 << 14, kBlockSize = 8, kParallelism = 5;
  std::string key(kKeyBytes, 0);
  if (EVP_PBE_scrypt(token.data(), token.size(), In(kSalt), kSalt.size(), kCost, kBlockSize,
                     kParallelism, 0, Out(key), key.size()) != 1) {
    return Exhausted("scrypt, which needs 16 MiB of memory, could not make a key from it");
  }
  return key;
}

std::string Sign(const std::string& key, absl::string_view purpose, absl::string_view message) {
  const std::string text = absl::StrCat(purpose, "\n", message);
  std::string signature(kKeyBytes, 0);
  CheckOpenSsl(HMAC(EVP_sha256(), key.data(), key.size(), In(text), text.size(), Out(signature),
                    nullptr) != nullptr);
  return signature;
}

void CheckOpenSsl(bool succeeded) {
  if (!succeeded && errno == ENOMEM) throw std::bad_alloc();
  GW_CHECK(succeeded);
}

std::string NewNonce() {
  const uint64_t words[] = {RandomId(), RandomId(), RandomId(), RandomId()};
  return std::string(AsBytes(absl::MakeSpan(words)));
}

bool SameSecret(absl::string_view first, absl::string_view second) {
  return first.size() == second.size() &&
         CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

}  // namespace gradwire
