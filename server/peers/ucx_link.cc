// Each link has its own UCX context, worker and endpoint. UCX cannot cancel a receive in progress,
// but destroying the worker closes every socket and queue pair that could write to its buffer.
#include "server/peers/ucx_link.h"

#ifdef KVKEEP_WITH_UCX

#include <dlfcn.h>
#include <poll.h>
#include <ucp/api/ucp.h>

#include <deque>

#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"

// clang-format off
#define KVKEEP_UCX_FUNCTIONS(F)                                                                   \
  F(ucp_cleanup) F(ucp_config_modify) F(ucp_config_read) F(ucp_config_release)                    \
  F(ucp_ep_close_nbx) F(ucp_ep_create) F(ucp_get_version_string) F(ucp_init_version)              \
  F(ucp_request_cancel) F(ucp_request_check_status) F(ucp_request_free) F(ucp_tag_recv_nbx)       \
  F(ucp_tag_recv_request_test) F(ucp_tag_send_nbx) F(ucp_worker_arm) F(ucp_worker_create)         \
  F(ucp_worker_destroy) F(ucp_worker_get_address) F(ucp_worker_get_efd) F(ucp_worker_progress)    \
  F(ucp_worker_release_address) F(ucs_status_string)
// clang-format on

namespace kvkeep {
namespace {

// Pointers to the UCX functions that kvkeep calls. UCX is loaded only for --peer-transport ucx,
// because its libraries install signal handlers and hook mmap when loaded. Dynamic loading also
// selects the operator's build, with its RDMA drivers.
struct UcxLibrary {
#define KVKEEP_UCX_DECLARE(name) decltype(&::name) name = nullptr;
  KVKEEP_UCX_FUNCTIONS(KVKEEP_UCX_DECLARE)
#undef KVKEEP_UCX_DECLARE
};

absl::StatusOr<UcxLibrary> ResolveUcxSymbols() {
  void* const library = dlopen("libucp.so.0", RTLD_NOW);
  if (library == nullptr) {
    return FailedPrecondition("--peer-transport ucx needs UCX, which Debian has as libucx0: %s",
                              dlerror());
  }
  UcxLibrary ucx;
#define KVKEEP_UCX_FIND(name)                                             \
  ucx.name = reinterpret_cast<decltype(ucx.name)>(dlsym(library, #name)); \
  if (ucx.name == nullptr)                                                \
    return FailedPrecondition("libucp.so.0 is too old: it has no symbol %s", #name);
  KVKEEP_UCX_FUNCTIONS(KVKEEP_UCX_FIND)
#undef KVKEEP_UCX_FIND
  return ucx;
}

// Loads the library on the first call. Thread-safe.
const absl::StatusOr<UcxLibrary>& GetUcxLibrary() {
  static const auto& library = *new absl::StatusOr<UcxLibrary>(ResolveUcxSymbols());
  return library;
}

// Only completions indicate progress, so a long message is split into fragments.
constexpr size_t kMaxFragmentBytes = 2 << 20;
constexpr absl::Duration kCancelPollPeriod = absl::Milliseconds(20);

class UcxLink final : public DataLink {
 public:
  UcxLink(const UcxLibrary& ucx, absl::Duration timeout) : ucx_(ucx), timeout_(timeout) {}
  UcxLink(const UcxLink&) = delete;
  ~UcxLink() override { CloseEndpoint(); }

  absl::Status Open(const std::string& devices);

  Address GetAddress() const override { return address_; }
  absl::Status ConnectToPeer(const Address& remote_address, CancelCheck is_cancelled) override;
  absl::StatusOr<int64_t> StartSend(absl::Span<const char> bytes) override {
    return StartMessage(const_cast<char*>(bytes.data()), bytes.size(), /*is_receive=*/false);
  }
  absl::StatusOr<int64_t> StartReceive(absl::Span<char> bytes) override {
    return StartMessage(bytes.data(), bytes.size(), /*is_receive=*/true);
  }
  absl::Status WaitForMessage(int64_t message_id, CancelCheck is_cancelled) override;

 private:
  struct Fragment {
    void* request = nullptr;
    size_t bytes = 0;
    bool is_receive = false;
  };

  absl::StatusOr<int64_t> StartMessage(char* data, size_t bytes, bool is_receive);
  ucs_status_t PollFragment(const Fragment& fragment) const;
  void WaitForEvents(absl::Duration timeout) const;
  // Converts `status` to an absl::Status, and closes the link if `status` is an error.
  absl::Status CheckResult(ucs_status_t status, absl::string_view operation);
  void CloseEndpoint();

  const UcxLibrary& ucx_;
  const absl::Duration timeout_;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  int event_fd_ = -1;                      // Owned by `worker_`.
  ucs_status_t endpoint_status_ = UCS_OK;  // Set by the endpoint's error handler.
  Address address_;
  uint64_t send_tag_ = 0;
  uint64_t receive_tag_ = 0;
  std::deque<Fragment> fragments_;  // The in-flight fragments, oldest first.
  int64_t completed_count_ = 0;
};

absl::Status UcxLink::Open(const std::string& devices) {
  ucp_config_t* config = nullptr;
  KVKEEP_RETURN_IF_ERROR(
      CheckResult(ucx_.ucp_config_read(nullptr, nullptr, &config), "reading the configuration"));
  ucs_status_t status = ucx_.ucp_config_modify(config, "NET_DEVICES", devices.c_str());
  for (const char* setting : {"SHM_DEVICES", "ACC_DEVICES", "SELF_DEVICES"}) {
    if (status == UCS_OK) status = ucx_.ucp_config_modify(config, setting, "");
  }
  const ucp_params_t context_params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                       .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  if (status == UCS_OK) {
    status =
        ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &context_params, config, &context_);
  }
  ucx_.ucp_config_release(config);
  KVKEEP_RETURN_IF_ERROR(CheckResult(
      status, absl::StrFormat("opening %s, which `ucx_info -d` must list", Quote(devices))));

  const ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                             .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  KVKEEP_RETURN_IF_ERROR(
      CheckResult(ucx_.ucp_worker_create(context_, &worker_params, &worker_), "creating a worker"));
  KVKEEP_RETURN_IF_ERROR(
      CheckResult(ucx_.ucp_worker_get_efd(worker_, &event_fd_), "creating a worker"));
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  KVKEEP_RETURN_IF_ERROR(
      CheckResult(ucx_.ucp_worker_get_address(worker_, &address, &bytes), "creating a worker"));
  receive_tag_ = GenerateRandomId();
  address_.set_ucx_address(reinterpret_cast<const char*>(address), bytes);
  address_.set_first_tag(receive_tag_);
  ucx_.ucp_worker_release_address(worker_, address);
  return absl::OkStatus();
}

absl::Status UcxLink::ConnectToPeer(const Address& remote_address, CancelCheck is_cancelled) {
  if (remote_address.ucx_address().empty()) {
    return absl::InvalidArgumentError("a lane in PeerHello has an empty ucx_address");
  }
  const auto on_error = [](void* link, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<UcxLink*>(link)->endpoint_status_ = status;
  };
  const ucp_ep_params_t params = {
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(remote_address.ucx_address().data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {on_error, this}};
  KVKEEP_RETURN_IF_ERROR(
      CheckResult(ucx_.ucp_ep_create(worker_, &params, &endpoint_), "connecting"));
  send_tag_ = remote_address.first_tag();
  KVKEEP_RETURN_IF_ERROR(StartSend({}).status());
  KVKEEP_ASSIGN_OR_RETURN(const int64_t handshake_id, StartReceive({}));
  return WaitForMessage(handshake_id, is_cancelled);
}

absl::StatusOr<int64_t> UcxLink::StartMessage(char* data, size_t bytes, bool is_receive) {
  if (endpoint_ == nullptr)
    return absl::UnavailableError(
        "the UCX link has no endpoint: it is not connected, or was closed after an error");
  const ucp_request_param_t params = {
      .op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
      .memory_type = UCS_MEMORY_TYPE_HOST};
  do {
    const size_t size = std::min(bytes, kMaxFragmentBytes);
    void* const request =
        is_receive ? ucx_.ucp_tag_recv_nbx(worker_, data, size, receive_tag_++, UINT64_MAX, &params)
                   : ucx_.ucp_tag_send_nbx(endpoint_, data, size, send_tag_++, &params);
    if (UCS_PTR_IS_ERR(request)) return CheckResult(UCS_PTR_STATUS(request), "transferring pages");
    fragments_.push_back({request, size, is_receive});
    data += size;
    bytes -= size;
  } while (bytes > 0);
  return completed_count_ + std::ssize(fragments_);
}

ucs_status_t UcxLink::PollFragment(const Fragment& fragment) const {
  if (!fragment.is_receive) return ucx_.ucp_request_check_status(fragment.request);
  ucp_tag_recv_info_t received = {};
  const ucs_status_t status = ucx_.ucp_tag_recv_request_test(fragment.request, &received);
  return status == UCS_OK && received.length != fragment.bytes ? UCS_ERR_MESSAGE_TRUNCATED : status;
}

void UcxLink::WaitForEvents(absl::Duration timeout) const {
  if (ucx_.ucp_worker_arm(worker_) == UCS_ERR_BUSY) return;
  pollfd poll_fd = {event_fd_, POLLIN};
  poll(&poll_fd, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout)) + 1);
}

absl::Status UcxLink::WaitForMessage(int64_t message_id, CancelCheck is_cancelled) {
  if (endpoint_ == nullptr)
    return absl::UnavailableError(
        "the UCX link has no endpoint: it is not connected, or was closed after an error");
  absl::Time deadline = absl::Now() + timeout_;
  while (completed_count_ < message_id) {
    if (const ucs_status_t status = PollFragment(fragments_.front()); status != UCS_INPROGRESS) {
      KVKEEP_RETURN_IF_ERROR(CheckResult(status, "transferring pages"));
      ucx_.ucp_request_free(fragments_.front().request);
      fragments_.pop_front();
      ++completed_count_;
      deadline = absl::Now() + timeout_;
      continue;
    }
    KVKEEP_RETURN_IF_ERROR(CheckResult(endpoint_status_, "transferring pages"));
    if (ucx_.ucp_worker_progress(worker_) != 0 && absl::Now() < deadline) continue;
    if (is_cancelled()) {
      CloseEndpoint();
      return absl::CancelledError(
          absl::StrFormat("the wait for UCX message %d was cancelled", message_id));
    }
    const absl::Duration remaining_time = deadline - absl::Now();
    if (remaining_time <= absl::ZeroDuration()) {
      CloseEndpoint();
      return DeadlineExceeded("no UCX message has completed for %s",
                              absl::FormatDuration(timeout_));
    }
    WaitForEvents(std::min(remaining_time, kCancelPollPeriod));
  }
  // Sends pending acknowledgements now, because no thread makes progress on an idle link.
  ucx_.ucp_worker_progress(worker_);
  return absl::OkStatus();
}

absl::Status UcxLink::CheckResult(ucs_status_t status, absl::string_view operation) {
  if (status == UCS_OK) return absl::OkStatus();
  CloseEndpoint();
  return Unavailable("UCX failed in %s: %s", operation, ucx_.ucs_status_string(status));
}

void UcxLink::CloseEndpoint() {
  for (const Fragment& fragment : fragments_) {
    if (fragment.is_receive) ucx_.ucp_request_cancel(worker_, fragment.request);
  }
  if (endpoint_ != nullptr) {
    const ucp_request_param_t close_params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                              .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void* const close_request =
        ucx_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &close_params);
    if (UCS_PTR_IS_PTR(close_request)) ucx_.ucp_request_free(close_request);
  }
  for (const Fragment& fragment : std::exchange(fragments_, {})) {
    ucx_.ucp_request_free(fragment.request);
  }
  if (worker_ != nullptr) ucx_.ucp_worker_destroy(std::exchange(worker_, nullptr));
  if (context_ != nullptr) ucx_.ucp_cleanup(std::exchange(context_, nullptr));
}

}  // namespace

absl::StatusOr<std::string> LoadUcxLibrary() {
  KVKEEP_RETURN_IF_ERROR(GetUcxLibrary().status());
  return GetUcxLibrary()->ucp_get_version_string();
}

absl::StatusOr<std::unique_ptr<DataLink>> CreateUcxLink(const std::string& devices,
                                                        absl::Duration timeout) {
  KVKEEP_RETURN_IF_ERROR(GetUcxLibrary().status());
  auto link = std::make_unique<UcxLink>(*GetUcxLibrary(), timeout);
  const absl::Status status = link->Open(devices);
  if (!status.ok()) return absl::FailedPreconditionError(status.message());
  return link;
}

}  // namespace kvkeep

#else  // KVKEEP_WITH_UCX

namespace kvkeep {

absl::StatusOr<std::string> LoadUcxLibrary() {
  return absl::FailedPreconditionError(
      "this kvkeepd was built without UCX; install libucx-dev and build again, or use "
      "--peer-transport grpc");
}

absl::StatusOr<std::unique_ptr<DataLink>> CreateUcxLink(const std::string& /*devices*/,
                                                        absl::Duration /*timeout*/) {
  return LoadUcxLibrary().status();
}

}  // namespace kvkeep

#endif  // KVKEEP_WITH_UCX
