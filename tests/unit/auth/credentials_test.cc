#include "server/auth/credentials.h"

#include <string>

#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

const std::string kEngineToken = "0123456789abcdef0123456789abcdeX";
const std::string kAdminToken = "0123456789abcdef0123456789abcdeY";

testing::AssertionResult IsCredentialTextRejected(const std::string& text,
                                                  const std::string& message) {
  return HasError(CredentialSet::ParseText(text), absl::StatusCode::kInvalidArgument, message);
}

TEST(CredentialSetTest, FindsCredentialsByTokenSubjectAndName) {
  ASSERT_OK_AND_ASSIGN(const CredentialSet credentials,
                       CredentialSet::ParseText(
                           "# comment\n\nengine schedule token=" + kEngineToken +
                           "  # comment\nroot admin subject=\"Site Admin\" token=" + kAdminToken));
  const Credential* const engine = credentials.FindByName("engine");
  const Credential* const root = credentials.FindByName("root");
  ASSERT_NE(engine, nullptr);
  ASSERT_NE(root, nullptr);
  EXPECT_EQ(engine->role, Role::kSchedule);
  EXPECT_EQ(credentials.FindByToken(kEngineToken), engine);
  EXPECT_EQ(credentials.FindByToken(kAdminToken), root);
  EXPECT_EQ(credentials.FindBySubject("Site Admin"), root);
  EXPECT_EQ(credentials.FindByToken(kEngineToken + "0"), nullptr);
  EXPECT_EQ(credentials.FindByToken("Site Admin"), nullptr);
  EXPECT_EQ(credentials.FindBySubject(kAdminToken), nullptr);
}

TEST(CredentialSetTest, PatternsMatchExactNamesAndPrefixes) {
  ASSERT_OK_AND_ASSIGN(const CredentialSet credentials,
                       CredentialSet::ParseText("engine schedule subject=e pools=a,team-*"));
  const Credential& engine = credentials.credentials()[0];
  EXPECT_TRUE(engine.AllowsPool("a"));
  EXPECT_TRUE(engine.AllowsPool("team-1"));
  EXPECT_FALSE(engine.AllowsPool("ab"));
  EXPECT_FALSE(engine.AllowsPool("team"));
  EXPECT_TRUE(engine.AllowsScope("any"));
}

TEST(CredentialSetTest, RejectsInvalidLines) {
  EXPECT_TRUE(IsCredentialTextRejected("", "no credential"));
  EXPECT_TRUE(IsCredentialTextRejected("a local subject=a", "must be the role"));
  EXPECT_TRUE(IsCredentialTextRejected("a observe", "must specify token= or subject="));
  EXPECT_TRUE(IsCredentialTextRejected("a observe subject=\"a", "unterminated double quote"));
  EXPECT_TRUE(IsCredentialTextRejected("a observe subject=a pools=x*y", "'*' only at the end"));
  EXPECT_TRUE(
      IsCredentialTextRejected("a admin subject=a scopes=s", "cannot restrict the role admin"));
  EXPECT_TRUE(
      IsCredentialTextRejected("a observe subject=a\na observe subject=b", "line 2: duplicate"));
  EXPECT_TRUE(IsCredentialTextRejected("a observe subject=a\nb observe subject=a",
                                       "a already has this subject"));
}

TEST(CredentialSetTest, RejectsShortAndPeriodicTokens) {
  EXPECT_TRUE(IsCredentialTextRejected("a observe token=0123456789", "the token is weak"));
  EXPECT_TRUE(IsCredentialTextRejected("a observe token=0123456789abcdef0123456789abcdef",
                                       "the token is weak"));
}

TEST(CredentialSetTest, ErrorsDoNotContainMisplacedTokens) {
  for (const std::string& line :
       {kEngineToken + " observe subject=a", "a " + kEngineToken, "a observe " + kEngineToken}) {
    const absl::Status status = CredentialSet::ParseText(line).status();
    EXPECT_FALSE(status.ok());
    EXPECT_THAT(status.ToString(), testing::Not(testing::HasSubstr(kEngineToken)));
  }
}

TEST(CredentialTest, OnlyLocalCredentialHasPinOwnerZero) {
  EXPECT_EQ(Credential::GetLocalCredential().GetPinOwner(), 0);
  EXPECT_NE(Credential{.name = "a"}.GetPinOwner(), 0);
  EXPECT_NE(Credential{.name = "a"}.GetPinOwner(), Credential{.name = "b"}.GetPinOwner());
}

}  // namespace
}  // namespace kvkeep
