// Every release recovers the state of earlier releases, and does not modify state of a newer
// format.
//
// When kStateFormat is incremented, keep the old fixtures, and add a state that exercises the new
// format to kFormats. Generate its fixture by running this test with
// KVKEEP_WRITE_STATE=tests/simulation/state_format_N.txt.
#include "server/keeper/state_format.h"

#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "server/keeper/checksum_store.h"
#include "tests/simulation/test_prefixes.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using testing::HasSubstr;

constexpr char kPrompt[] = "prompt { scope: 's' tokens: [1, 2, 3, 4, 5, 6, 7, 8, 9] }";
constexpr char kLastRequest[] =
    "orders { fork { parent: 2 child: 3 at: 6 } } orders { step { sequences: 3 counts: 1 } }";

// The snapshot has a pinned prefix and a sequence that shares it. The journal has a fork, whose
// step the worker has not run yet.
StoreImage MakeBasicState() {
  SimulatedDaemon daemon({.segment_bytes = 1 << 20});
  StoreEntries no_entries;
  EXPECT_OK(AdoptStateFormat(no_entries, daemon.store()));
  daemon.CreatePool(1);
  const WorkerRing& ring = daemon.GetRing(daemon.AttachWorker(kClient, 0, v1::LAUNCH_WORKER));
  SendTextRequest(daemon, 1, absl::StrCat("orders { admit { sequence: 1 ", kPrompt, " } }"));
  SendTextRequest(daemon, 2, "orders { step { sequences: 1 counts: 9 } }");
  ring->entry(ring->consumed_count++).state = kFinished;
  SendTextRequest(daemon, 3,
                  absl::StrCat("orders { commit { step: 1 } } orders { release { sequence: 1 } }",
                               "orders { pin { seconds: 5e9 ", kPrompt, " } }",
                               "orders { admit { sequence: 2 ", kPrompt, " } }"));
  daemon.RestartServer(/*is_upgrade=*/true);
  SendTextRequest(daemon, 4, kLastRequest);
  return daemon.store().CaptureImage();
}

void VerifyBasicState(const StoreImage& image) {
  ASSERT_TRUE(image.entries.contains("pool/7/snapshot"));
  SimulatedDaemon daemon({.image = image, .segment_bytes = 1 << 20});
  StoreEntries entries = daemon.store().CopyEntries();
  EXPECT_EQ(AdoptStateFormat(entries, daemon.store()).value_or(-1), 1);
  ASSERT_THAT(SimulatedDaemon::GetWarnings(), testing::IsEmpty());

  EXPECT_THAT(SendTextRequest(daemon, 4, kLastRequest),
              HasSubstr("step { step: 2 counts: 1 lengths: 7 }"));
  EXPECT_THAT(SendTextRequest(daemon, 5, "orders { describe { sequence: 2 } }"),
              HasSubstr("length: 8 reserved: 8 cached_tokens: 8"));
  const std::vector<uint64_t> workers = daemon.GetPool().workers().ListWorkerIds(kClient);
  ASSERT_EQ(workers.size(), 1);
  daemon.MapRing(workers[0]);
  const WorkerRing& ring = daemon.GetRing(workers[0]);
  ASSERT_EQ(ring->published_count, 2);
  v1::Plan plan;
  ASSERT_TRUE(plan.ParseFromString(ring.ReadPlanBytes(1)));
  EXPECT_EQ(plan.step(), 2);
  ring->entry(ring->consumed_count++).state = kFinished;
  EXPECT_THAT(SendTextRequest(daemon, 6,
                              "orders { commit { step: 2 } } orders { describe { sequence: 3 } }"),
              HasSubstr("length: 7 reserved: 7"));

  daemon.GetPool().operations().DropClient(kClient);
  EXPECT_EQ(daemon.GetPool().GetStatus().stats().held(), 2) << "expected only the two pinned pages";
  EXPECT_THAT(SendTextRequest(daemon, 7, absl::StrCat("orders { match { ", kPrompt, " } }")),
              HasSubstr("tokens: 8"));
}

void VerifyPrefix(SimulatedDaemon& daemon, int prefix_number, bool resident) {
  EXPECT_THAT(SendTextRequest(daemon, 0,
                              absl::StrCat("orders { match { resident_only: true ",
                                           FormatPrompt(prefix_number), " } }")),
              HasSubstr(resident ? "tokens: 8" : "tokens: 0"));
  EXPECT_EQ(LoadPrefix(daemon, prefix_number), 2);
}

// An elastic pool with a host tier. The snapshot follows a growth. The journal has a shrink that
// evicts two prefixes and relocates another, and a load.
StoreImage MakeTieredState() {
  SimulatedDaemon daemon({.segment_bytes = 1 << 20});
  StoreEntries no_entries;
  EXPECT_OK(AdoptStateFormat(no_entries, daemon.store()));
  v1::PoolSpec overrides;
  overrides.set_max_pages(64);
  overrides.set_host_size("8KiB");
  overrides.set_eviction(v1::EVICTION_LRU);
  daemon.CreatePool(1, overrides);
  EXPECT_OK(daemon.GetPool().resizer().RequestResize("", 40));
  for (const int prefix_number : {1, 2, 3, 4}) StorePrefix(daemon, prefix_number);
  daemon.RestartServer(/*is_upgrade=*/true);
  EXPECT_OK(daemon.GetPool().resizer().RequestResize("", 4));
  VerifyPrefix(daemon, 1, /*resident=*/false);
  return daemon.store().CaptureImage();
}

void VerifyTieredState(const StoreImage& image) {
  SimulatedDaemon daemon({.image = image, .segment_bytes = 1 << 20});
  ASSERT_THAT(SimulatedDaemon::GetWarnings(), testing::IsEmpty());
  EXPECT_EQ(daemon.GetPool().GetStatus().stats().capacity(), 4);
  for (const int prefix_number : {1, 4, 2, 3})
    VerifyPrefix(daemon, prefix_number, prefix_number == 1 || prefix_number == 4);
  EXPECT_OK(daemon.GetPool().resizer().RequestResize("", 64));
  EXPECT_EQ(daemon.GetPool().GetStatus().stats().free(), 60);
}

void PutEntries(const StoreEntries& entries, Store& store) {
  for (const auto& [name, entry] : entries) {
    EXPECT_OK(store.PutEntry(name, entry.value, GetRawFds(entry.fds)));
  }
}

// The tiered state in the current format, in which each keeper entry has a checksum.
StoreImage MakeChecksummedState() {
  MemoryStore store{StoreImage()};
  StoreEntries no_entries;
  ChecksumStore checksum_store(store, no_entries);
  PutEntries(MemoryStore(MakeTieredState()).CopyEntries(), checksum_store);
  return store.CaptureImage();
}

void VerifyChecksummedState(const StoreImage& image) {
  MemoryStore store(image);
  StoreEntries entries = store.CopyEntries();
  ChecksumStore(store, entries).DropCorruptEntries(entries);
  ASSERT_EQ(entries.size(), image.entries.size());
  PutEntries(entries, store);
  VerifyTieredState(store.CaptureImage());
}

// An opaque pool. The snapshot has a lease with a minimum, an indexed page, and a publication and a
// release that wait for fence 2. The journal has a completed fence and an acquisition.
StoreImage MakeLeasedState() {
  SimulatedDaemon daemon({.segment_bytes = 1 << 20});
  v1::PoolSpec overrides;
  overrides.set_page_bytes(64);
  v1::CreatePoolRequest request = SimulatedDaemon::MakePoolRequest(1, overrides);
  request.mutable_spec()->clear_max_tokens();
  EXPECT_OK(daemon.pools().CreatePool(request));
  const uint64_t worker_id = daemon.AttachWorker(kClient, 0, v1::LAUNCH_WORKER);
  SendTextRequest(daemon, 1,
                  "orders { allocate_pages { count: 4 } } orders { reserve_pages { min_pages: 5 } }"
                  "orders { publish_pages { scope: 's' pages { key: 'a' page: 1 } } }"
                  "orders { publish_pages { scope: 's' fence: 1 pages { key: 'b' page: 2 } } }"
                  "orders { publish_pages { scope: 's' fence: 2 pages { key: 'c' page: 3 } } }"
                  "orders { release_pages { pages: [4, 3] fence: 2 } }");
  daemon.RestartServer(/*is_upgrade=*/true);
  daemon.GetRing(worker_id)->completed_fence = 1;
  SendTextRequest(daemon, 2, "orders { acquire_pages { prompt { scope: 's' keys: 'b' } } }");
  return daemon.store().CaptureImage();
}

void VerifyLeasedState(const StoreImage& image) {
  constexpr char kAcquireKeys[] =
      "orders { acquire_pages { prompt { scope: 's' keys: ['a', 'b', 'c'] } } }";
  SimulatedDaemon daemon({.image = image, .segment_bytes = 1 << 20});
  ASSERT_THAT(SimulatedDaemon::GetWarnings(), testing::IsEmpty());
  EXPECT_EQ(daemon.GetPool().GetStatus().stats().quarantined(), 2);
  daemon.GetPool().state().InspectState([](const PoolState& state) {
    EXPECT_EQ(state.cache().leases().ListLeases().at(0).min_pages, 5);
  });
  EXPECT_THAT(SendTextRequest(daemon, 3, kAcquireKeys), HasSubstr("pages: 1 pages: 2 pages: 0"));
  const uint64_t worker_id = daemon.ListWorkerIds(kClient).at(0);
  daemon.MapRing(worker_id);
  daemon.GetRing(worker_id)->completed_fence = 2;
  EXPECT_THAT(SendTextRequest(daemon, 4, kAcquireKeys), HasSubstr("pages: 1 pages: 2 pages: 3"));
  EXPECT_EQ(daemon.GetPool().GetStatus().stats().free(), SimulatedDaemon::kPageCount - 3);
}

StoreImage ReadFixture(absl::string_view name) {
  std::ostringstream text;
  text << std::ifstream(absl::StrCat(KVKEEP_SIM_DIR, "/", name, ".txt")).rdbuf();
  return StoreImage::FromText(text.str());
}

struct Format {
  StoreImage (*make_state)();
  void (*verify_state)(const StoreImage&);
};
constexpr std::array<Format, kStateFormat> kFormats = {
    {{MakeBasicState, VerifyBasicState},
     {MakeTieredState, VerifyTieredState},
     {MakeChecksummedState, VerifyChecksummedState}}};

TEST(StateFormatTest, RecoversStateOfThisRelease) {
  std::string text;
  for (const Format& format : kFormats) {
    text = format.make_state().ToText();
    format.verify_state(StoreImage::FromText(text));
  }
  if (const char* const path = std::getenv("KVKEEP_WRITE_STATE")) std::ofstream(path) << text;
}

TEST(StateFormatTest, RecoversFixtureOfEveryFormat) {
  for (int version = 1; version <= kStateFormat; ++version) {
    SCOPED_TRACE(testing::Message() << "format " << version);
    kFormats[version - 1].verify_state(ReadFixture(absl::StrCat("state_format_", version)));
  }
}

TEST(StateFormatTest, RecoversLeasesOfThisReleaseAndOfFormat3) {
  const std::string text = MakeLeasedState().ToText();
  VerifyLeasedState(StoreImage::FromText(text));
  if (const char* const path = std::getenv("KVKEEP_WRITE_LEASES")) std::ofstream(path) << text;
  VerifyLeasedState(ReadFixture("state_format_3_leases"));
}

// Returns the entries of two pools after a server has adopted state of format 1 and, if
// `raise_format`, has raised the format.
StoreImage MakeUpgradedEntries(bool raise_format) {
  MemoryStore store{StoreImage()};
  v1::StoredFormat initial_format;
  initial_format.set_version(1);
  initial_format.set_starts(3);
  EXPECT_OK(store.PutEntry(kFormatEntry, initial_format.SerializeAsString(), {}));
  for (const char* name : {"pool/1", "pool/1/resize", "pool/2"})
    EXPECT_OK(store.PutEntry(name, "old", {}));
  StoreEntries entries = store.CopyEntries();
  ChecksumStore checksum_store(store, entries);
  const int32_t restarts = AdoptStateFormat(entries, checksum_store).value();
  if (raise_format) {
    EXPECT_OK(checksum_store.EnableChecksums(EncodeStateFormat(restarts + 1)));
  }
  EXPECT_OK(checksum_store.PutEntry("pool/2/resize", "new", {}));
  return store.CaptureImage();
}

// Returns the format version and the start count, parsed as every release parses them.
std::pair<int, int> ParseFormatEntry(const StoreImage& image) {
  v1::StoredFormat format;
  EXPECT_TRUE(format.ParseFromString(image.entries.at(kFormatEntry).value));
  return {format.version(), format.starts()};
}

StoreEntries VerifyEntries(const StoreImage& image) {
  MemoryStore store(image);
  StoreEntries entries = store.CopyEntries();
  ChecksumStore(store, entries).DropCorruptEntries(entries);
  EXPECT_OK(CheckStateFormat(entries));
  return entries;
}

TEST(StateFormatTest, WritesEarlierFormatUntilItIsRaised) {
  const StoreImage before = MakeUpgradedEntries(/*raise_format=*/false);
  EXPECT_EQ(ParseFormatEntry(before), std::pair(1, 4));
  EXPECT_EQ(before.entries.at("pool/2/resize").value, "new");
  EXPECT_EQ(before.entries.size(), 5);

  const StoreImage after = MakeUpgradedEntries(/*raise_format=*/true);
  EXPECT_EQ(ParseFormatEntry(after), std::pair(kStateFormat, 4));
  StoreEntries entries = VerifyEntries(after);
  EXPECT_EQ(entries.size(), 5);
  EXPECT_EQ(entries["pool/1/resize"].value, "old");
  EXPECT_EQ(entries["pool/2/resize"].value, "new");
}

TEST(StateFormatTest, FlippedBitInEntryDropsOnlyItsPool) {
  const StoreImage intact = MakeUpgradedEntries(/*raise_format=*/true);
  for (const auto& [name, entry] : intact.entries) {
    for (size_t bit = 0; bit < 8 * entry.value.size(); ++bit) {
      SCOPED_TRACE(absl::StrCat("bit ", bit, " of ", name));
      StoreImage image = intact;
      image.entries[name].value[bit / 8] ^= 1 << bit % 8;
      const StoreEntries entries = VerifyEntries(image);
      for (const char* pool : {"pool/1", "pool/2"}) {
        EXPECT_EQ(entries.contains(pool), !name.starts_with(pool));
      }
    }
  }
}

TEST(StateFormatTest, RejectsNewerFormatWithoutModifyingState) {
  StoreImage image = MakeBasicState();
  v1::StoredFormat format;
  format.set_version(kStateFormat + 1);
  image.entries.at("format").value = format.SerializeAsString();
  MemoryStore store(image);
  StoreEntries entries = store.CopyEntries();
  ChecksumStore checksum_store(store, entries);
  EXPECT_TRUE(HasError(AdoptStateFormat(entries, checksum_store),
                       absl::StatusCode::kFailedPrecondition,
                       absl::StrCat("state of format ", kStateFormat + 1)));
  EXPECT_TRUE(store.CaptureImage().entries == image.entries);
}

}  // namespace
}  // namespace kvkeep
