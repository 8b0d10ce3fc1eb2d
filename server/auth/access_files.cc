#include "server/auth/access_files.h"

#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <sys/stat.h>

#include <memory>

#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/tcp_access.h"

namespace kvkeep {
namespace {

template <typename T>
using OpenSslPtr = std::unique_ptr<T, void (*)(T*)>;

template <typename T>
OpenSslPtr<T> ReadPem(const std::string& text, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                      void (*release)(T*)) {
  const OpenSslPtr<BIO> input(BIO_new_mem_buf(text.data(), text.size()), BIO_vfree);
  // Without the empty password, OpenSSL would prompt for one on the terminal.
  return {read(input.get(), nullptr, nullptr, const_cast<char*>("")), release};
}

// Validates the certificate and key in `contents`. gRPC would only log a validation error, and then
// fail to start or fail every handshake.
absl::Status CheckTlsFiles(const v1::StoredAccessFiles& contents) {
  const auto certificate = ReadPem(contents.certificate(), PEM_read_bio_X509, X509_free);
  const auto key = ReadPem(contents.key(), PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!certificate) return absl::InvalidArgumentError("--tls-cert has no PEM certificate");
  if (!key) return absl::InvalidArgumentError("--tls-key has no unencrypted PEM private key");
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    return absl::InvalidArgumentError("--tls-key does not match the public key in --tls-cert");
  }
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0) {
    return absl::InvalidArgumentError("the certificate in --tls-cert has expired");
  }
  const OpenSslPtr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (SSL_CTX_use_certificate(context.get(), certificate.get()) != 1) {
    return absl::InvalidArgumentError(
        "the key or digest of --tls-cert is too weak for OpenSSL's security level");
  }
  if (!contents.client_ca().empty() &&
      !ReadPem(contents.client_ca(), PEM_read_bio_X509, X509_free)) {
    return absl::InvalidArgumentError("--client-ca has no PEM certificate");
  }
  return absl::OkStatus();
}

absl::Status CheckListenFlags(const ListenOptions& options) {
  if (options.credentials.empty()) {
    return absl::InvalidArgumentError(
        "--listen requires --credentials FILE, with a line NAME ROLE token=TOKEN for each caller");
  }
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key must be specified together");
  }
  if (!options.client_ca.empty() && options.tls_cert.empty()) {
    return absl::InvalidArgumentError("--client-ca requires --tls-cert and --tls-key");
  }
  if (struct stat file = {};
      stat(options.credentials.c_str(), &file) == 0 && (file.st_mode & S_IWOTH) != 0) {
    return absl::InvalidArgumentError("the --credentials file is world-writable; chmod 600 it");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<AccessFiles> AccessFiles::LoadFiles(const ListenOptions& options) {
  KVKEEP_RETURN_IF_ERROR(CheckListenFlags(options));
  v1::StoredAccessFiles contents;
  KVKEEP_ASSIGN_OR_RETURN(*contents.mutable_credentials(),
                          ReadAccessFile("the --credentials file", options.credentials));
  KVKEEP_ASSIGN_OR_RETURN(*contents.mutable_certificate(),
                          ReadAccessFile("--tls-cert", options.tls_cert));
  KVKEEP_ASSIGN_OR_RETURN(*contents.mutable_key(), ReadAccessFile("--tls-key", options.tls_key));
  KVKEEP_ASSIGN_OR_RETURN(*contents.mutable_client_ca(),
                          ReadAccessFile("--client-ca", options.client_ca));
  if (!options.tls_cert.empty()) KVKEEP_RETURN_IF_ERROR(CheckTlsFiles(contents));
  absl::StatusOr<CredentialSet> credentials = CredentialSet::ParseText(contents.credentials());
  KVKEEP_RETURN_IF_ERROR(AnnotateStatus(credentials.status(), EscapePath(options.credentials)));
  if (credentials->has_subjects() && options.client_ca.empty()) {
    return absl::InvalidArgumentError(
        "a credential has a subject=, which requires --client-ca to verify its certificate");
  }
  return AccessFiles{std::move(contents), *std::move(credentials)};
}

}  // namespace kvkeep
