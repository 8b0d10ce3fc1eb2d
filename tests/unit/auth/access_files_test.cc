#include "server/auth/access_files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

class AccessFilesTest : public testing::Test {
 protected:
  ~AccessFilesTest() override { unlink(path_.c_str()); }

  void WriteCredentials(const std::string& text, mode_t mode = 0600) const {
    std::ofstream(path_) << text;
    ASSERT_EQ(chmod(path_.c_str(), mode), 0);
  }

  static testing::AssertionResult IsLoadRejected(const ListenOptions& options,
                                                 const char* message) {
    return HasError(AccessFiles::LoadFiles(options), absl::StatusCode::kInvalidArgument, message);
  }

  const std::string path_ = testing::TempDir() + "kvkeep-credentials-" + std::to_string(getpid());
  const std::string token_line_ = "engine schedule token=0123456789abcdef0123456789abcdeX";
};

TEST_F(AccessFilesTest, LoadsCredentialsWithoutTls) {
  WriteCredentials(token_line_);
  ASSERT_OK_AND_ASSIGN(const AccessFiles files, AccessFiles::LoadFiles({.credentials = path_}));
  EXPECT_FALSE(files.has_tls());
  EXPECT_NE(files.credentials.FindByName("engine"), nullptr);
}

TEST_F(AccessFilesTest, RejectsWorldWritableCredentials) {
  WriteCredentials(token_line_, 0666);
  EXPECT_TRUE(IsLoadRejected({.credentials = path_}, "world-writable"));
}

TEST_F(AccessFilesTest, RejectsIncompleteTlsSettings) {
  WriteCredentials("engine schedule subject=engine");
  EXPECT_TRUE(IsLoadRejected({}, "--listen requires --credentials"));
  EXPECT_TRUE(IsLoadRejected({.credentials = path_}, "requires --client-ca"));
  EXPECT_TRUE(
      IsLoadRejected({.credentials = path_, .tls_cert = path_}, "must be specified together"));
  EXPECT_TRUE(IsLoadRejected({.credentials = path_, .tls_cert = path_, .tls_key = path_},
                             "--tls-cert has no PEM certificate"));
}

}  // namespace
}  // namespace kvkeep
