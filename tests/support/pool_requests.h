// Requests that the server's unit tests share.
#pragma once

#include <string>

#include "kvkeep/v1/admin.pb.h"

namespace kvkeep {

// Returns a request for a pool of 4 pages, with one layer and one KV head.
inline v1::CreatePoolRequest MakeSmallPoolRequest(const std::string& name) {
  v1::CreatePoolRequest request;
  request.set_name(name);
  v1::PoolSpec& spec = *request.mutable_spec();
  spec.mutable_shape()->set_layers(1);
  spec.mutable_shape()->set_kv_heads(1);
  spec.mutable_shape()->set_head_dim(16);
  spec.set_pages(4);
  spec.set_max_tokens(64);
  return request;
}

}  // namespace kvkeep
