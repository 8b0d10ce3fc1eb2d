// The library headers and generated code that tests/lint.sh precompiles for clang-tidy.
#pragma once

#include <bits/stdc++.h>
#include <gmock/gmock.h>
#include <grpcpp/grpcpp.h>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "kvkeep/v1/admin.grpc.pb.h"
#include "kvkeep/v1/compute.grpc.pb.h"
#include "kvkeep/v1/local.pb.h"
#include "kvkeep/v1/peer.grpc.pb.h"
#include "kvkeep/v1/scheduler.grpc.pb.h"
#include "kvkeep/v1/stored.pb.h"
