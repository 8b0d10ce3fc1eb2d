#include "server/auth/permissions.h"

#include <google/protobuf/text_format.h>

#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

template <typename Message>
Message ParseTextProto(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

ScheduleAuthorization AuthorizeTextRequest(const Credential& caller,
                                           const std::string& request_text) {
  return AuthorizeScheduleRequest(caller, ParseTextProto<v1::ScheduleRequest>(request_text));
}

const Credential kTenant = {.name = "tenant", .role = Role::kSchedule, .scopes = {"own"}};
const Credential kEngine = {.name = "engine", .role = Role::kSchedule};
const Credential kAdmin = {.name = "root", .role = Role::kAdmin};

TEST(PermissionsTest, RoleIncludesEarlierRoles) {
  EXPECT_OK(CheckRole(kEngine, Role::kObserve, "GetPool"));
  EXPECT_OK(CheckRole(Credential::GetLocalCredential(), Role::kLocal, "Launch"));
  EXPECT_TRUE(absl::IsPermissionDenied(CheckRole(kEngine, Role::kAdmin, "DeletePool")));
  EXPECT_TRUE(absl::IsPermissionDenied(CheckRole(kAdmin, Role::kLocal, "Launch")));
}

TEST(PermissionsTest, OnlyPeersAndLocalCallersMayFetchPages) {
  EXPECT_OK(CheckPeerRole({.name = "other", .role = Role::kPeer}));
  EXPECT_OK(CheckPeerRole(Credential::GetLocalCredential()));
  EXPECT_TRUE(absl::IsPermissionDenied(CheckPeerRole(kAdmin)));
}

TEST(PermissionsTest, EveryOrderWithPromptIsCheckedAgainstScopes) {
  for (const std::string kind : {"admit", "match", "prefetch", "pin", "prioritize"}) {
    const std::string prefix = "orders { " + kind + " { prompt { scope: ";
    EXPECT_OK(AuthorizeTextRequest(kTenant, prefix + "'own' } } }").denial) << kind;
    EXPECT_FALSE(AuthorizeTextRequest(kTenant, prefix + "'other' } } }").denial.ok()) << kind;
  }
}

TEST(PermissionsTest, DroppingPagesNeedsOwnScopeOrAdmin) {
  const std::string drop_own = "orders { drop_scope { scope: 'own' } }";
  EXPECT_OK(AuthorizeTextRequest(kTenant, drop_own).denial);
  EXPECT_OK(AuthorizeTextRequest(kAdmin, drop_own).denial);
  EXPECT_FALSE(AuthorizeTextRequest(kEngine, drop_own).denial.ok());
  EXPECT_FALSE(
      AuthorizeTextRequest(kTenant, "orders { drop_scope { scope: 'other' } }").denial.ok());
  EXPECT_FALSE(AuthorizeTextRequest(kEngine, "orders { clear {} }").denial.ok());
  EXPECT_OK(AuthorizeTextRequest(kEngine, "orders { clear { keep_index: true } }").denial);
}

TEST(PermissionsTest, AllowedRequestIsNotCopied) {
  EXPECT_FALSE(AuthorizeTextRequest(kTenant, "orders { step {} }").rewritten_request.has_value());
}

TEST(PermissionsTest, RewrittenRequestEndsBeforeDeniedOrderAndSetsPinOwner) {
  const auto [request, denial] = AuthorizeTextRequest(
      kTenant,
      "orders { pin { owner: 7 prompt { scope: 'own' } } } orders { clear {} } orders { sync {} }");
  EXPECT_TRUE(absl::IsPermissionDenied(denial));
  ASSERT_TRUE(request.has_value());
  ASSERT_EQ(request->orders_size(), 1);
  EXPECT_EQ(request->orders(0).pin().owner(), kTenant.GetPinOwner());
}

TEST(PermissionsTest, RedactsWorkerIdsAndOtherScopesUsage) {
  const auto status =
      ParseTextProto<v1::PoolStatus>("stats { free: 3 sequences: 2 } workers { id: 9 } tiers {}");
  EXPECT_EQ(RedactPoolStatus(kEngine, status).SerializeAsString(), status.SerializeAsString());
  EXPECT_EQ(RedactPoolStatus({.role = Role::kObserve}, status).workers(0).id(), 0);
  EXPECT_EQ(RedactPoolStatus(kTenant, status).ShortDebugString(), "stats { free: 3 }");
}

}  // namespace
}  // namespace kvkeep
