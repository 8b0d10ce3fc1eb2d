#include "server/state/operations.h"

#include <vector>

#include "proto/cpp/conversions.h"
#include "server/state/proto_conversions.h"

namespace kvkeep {
namespace {

Window ToWindow(const v1::Window& window) {
  return {window.tokens(), window.sink_tokens(), window.relative_positions()};
}

}  // namespace

const v1::Prompt* FindPrompt(const v1::Order& order) {
  if (order.has_admit()) return &order.admit().prompt();
  if (order.has_match()) return &order.match().prompt();
  if (order.has_prefetch()) return &order.prefetch().prompt();
  if (order.has_pin()) return &order.pin().prompt();
  if (order.has_acquire_pages()) return &order.acquire_pages().prompt();
  return order.has_prioritize() ? &order.prioritize().prompt() : nullptr;
}

absl::StatusOr<absl::Duration> ParseSeconds(const char* description, double seconds) {
  if (seconds >= 0) return absl::Seconds(seconds);
  return InvalidArgument("the duration of %s must be at least 0 seconds; got %g", description,
                         seconds);
}

absl::StatusOr<std::optional<Prompt>> HashPrompt(const v1::Order& order,
                                                 const CacheOptions& options) {
  if (order.has_publish_pages()) {
    std::vector<absl::string_view> keys;
    keys.reserve(order.publish_pages().pages_size());
    for (const v1::PublishedPage& page : order.publish_pages().pages()) keys.push_back(page.key());
    return Prompt::CreateKeyList(options, {.scope = order.publish_pages().scope()}, keys);
  }
  const v1::Prompt* const prompt_proto = FindPrompt(order);
  if (prompt_proto == nullptr) return std::nullopt;
  PromptSpec spec = {.scope = prompt_proto->scope(),
                     .tokens = prompt_proto->tokens(),
                     .positions = prompt_proto->positions(),
                     .max_tokens = prompt_proto->max_tokens(),
                     .window = ToWindow(prompt_proto->window())};
  KVKEEP_ASSIGN_OR_RETURN(spec.rope_mode, FromWire<RopeMode>(prompt_proto->rope_mode()));
  for (const v1::MediaSpan& span : prompt_proto->media()) {
    spec.media.push_back({span.begin(), span.length(), span.digest()});
  }
  // An empty prompt is a key list wherever a token prompt would be rejected.
  const bool is_key_list = !prompt_proto->keys().empty() || order.has_acquire_pages() ||
                           (options.is_opaque && spec.tokens.empty() && !order.has_admit());
  if (!is_key_list) return Prompt::Create(options, spec);
  const std::vector<absl::string_view> keys(prompt_proto->keys().begin(),
                                            prompt_proto->keys().end());
  return Prompt::CreateKeyList(options, spec, keys);
}

absl::Status ApplyOperationToCache(Cache& cache, ClientId client, const v1::Order& order,
                                   const std::optional<Prompt>& prompt, absl::Time now,
                                   v1::Result& result) {
  const auto set_sequence_result = [&](const absl::StatusOr<SequenceState>& sequence) {
    if (sequence.ok()) ToProto(*sequence, *result.mutable_sequence());
    return sequence.status();
  };
  const auto set_tokens_result = [&](const absl::StatusOr<int32_t>& count) {
    if (count.ok()) result.set_tokens(*count);
    return count.status();
  };
  const auto get_sequence_id = [](const auto& operation) {
    return SequenceId{operation.sequence()};
  };
  switch (order.kind_case()) {
    case v1::Order::kAdmit:
      return set_sequence_result(
          cache.AdmitSequence(client, get_sequence_id(order.admit()), *prompt));
    case v1::Order::kSync:
      return absl::OkStatus();
    case v1::Order::kMatch:
    case v1::Order::kPrefetch:
      return set_tokens_result(cache.MatchPrefix(*prompt));
    case v1::Order::kCommit: {
      const v1::CommitOrder& commit = order.commit();
      return cache.CommitStep(
          client, {StepId{commit.step()}, commit.ids(), commit.sequences(), commit.counts()});
    }
    case v1::Order::kAbort:
      return cache.AbortStep(client, StepId{order.abort().step()});
    case v1::Order::kFork: {
      const v1::ForkOrder& fork = order.fork();
      return set_sequence_result(
          cache.ForkSequence(client, SequenceId{fork.parent()}, SequenceId{fork.child()},
                             fork.has_at() ? std::optional(fork.at()) : std::nullopt));
    }
    case v1::Order::kTruncate: {
      const v1::TruncateOrder& truncate = order.truncate();
      const SequenceId sequence_id = get_sequence_id(truncate);
      if (truncate.has_pop()) {
        return set_sequence_result(cache.PopTokens(client, sequence_id, truncate.pop()));
      }
      if (truncate.has_length()) {
        return set_sequence_result(cache.TruncateSequence(client, sequence_id, truncate.length()));
      }
      return absl::InvalidArgumentError("a truncate operation must set either `length` or `pop`");
    }
    case v1::Order::kAccept:
      return set_sequence_result(cache.AcceptTreePath(client, get_sequence_id(order.accept()),
                                                      order.accept().leaf(), order.accept().ids()));
    case v1::Order::kSetWindow:
      return set_sequence_result(cache.SetWindow(client, get_sequence_id(order.set_window()),
                                                 ToWindow(order.set_window().window())));
    case v1::Order::kDescribe:
      return set_sequence_result(cache.GetSequenceState(client, get_sequence_id(order.describe())));
    case v1::Order::kRelease:
      return cache.ReleaseSequence(client, get_sequence_id(order.release()),
                                   order.release().preempt());
    case v1::Order::kPin: {
      KVKEEP_ASSIGN_OR_RETURN(const absl::Duration duration,
                              ParseSeconds("a pin", order.pin().seconds()));
      return set_tokens_result(cache.PinPrefix(*prompt, now + duration, order.pin().owner()));
    }
    case v1::Order::kPrioritize:
      return set_tokens_result(cache.SetPriority(*prompt, order.prioritize().priority()));
    case v1::Order::kDropScope:
      result.set_pages(cache.DropScope(order.drop_scope().scope()));
      return absl::OkStatus();
    case v1::Order::kClear:
      cache.ReleaseClientSequences(client, !order.clear().keep_index());
      return absl::OkStatus();
    case v1::Order::kStep:
    case v1::Order::kAllocatePages:
    case v1::Order::kPublishPages:
    case v1::Order::kAcquirePages:
    case v1::Order::kReleasePages:
    case v1::Order::kBindWorkers:
    case v1::Order::kReservePages:
    case v1::Order::KIND_NOT_SET:
      break;
  }
  return absl::InvalidArgumentError(
      "the operation's `kind` is unset, or this daemon does not support it");
}

}  // namespace kvkeep
