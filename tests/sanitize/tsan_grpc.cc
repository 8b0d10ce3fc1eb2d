// Annotates for ThreadSanitizer that the start of a gRPC operation happens before its completion,
// on whichever thread dequeues it. These definitions interpose on the library's.
#ifdef KVKEEP_ABSL_SYMBOL_PREFIX

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

#define ORIGINAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static const auto original = ORIGINAL(grpc_call_start_batch);
  if (tag != nullptr) __tsan_release(tag);
  return original(call, ops, nops, tag, reserved);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  static const auto original = ORIGINAL(grpc_completion_queue_next);
  const grpc_event event = original(cq, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE && event.tag != nullptr) __tsan_acquire(event.tag);
  return event;
}

#endif
