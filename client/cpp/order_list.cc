#include "client/cpp/order_list.h"

#include <algorithm>
#include <iterator>

#include "proto/cpp/local_socket.h"

namespace kvkeep::client {
namespace {

// Upper bounds on the encoding of a request's other fields, and of an order's tag and length.
constexpr size_t kRequestHeaderBytes = 32;
constexpr size_t kOrderHeaderBytes = 6;

}  // namespace

v1::Order& OrderList::AddOrder(OrderHandles order_handles) {
  handles.push_back(std::move(order_handles));
  return *request.add_orders();
}

void OrderList::RemoveFirstOrders(int count) {
  request.mutable_orders()->DeleteSubrange(0, count);
  handles.erase(handles.begin(), handles.begin() + count);
}

void OrderList::RemoveLastOrder() {
  request.mutable_orders()->RemoveLast();
  handles.pop_back();
}

void OrderList::MoveTail(int begin, OrderList& other) {
  if (begin == size()) return;
  if (begin == 0 && other.empty()) {
    request.mutable_orders()->Swap(other.request.mutable_orders());
    handles.swap(other.handles);
    return;
  }
  for (int index = begin; index < size(); ++index) {
    other.AddOrder(std::move(handles[index])) = std::move(*request.mutable_orders(index));
  }
  request.mutable_orders()->DeleteSubrange(begin, size() - begin);
  handles.resize(begin);
}

int OrderList::CountOrdersThatFit(int max_count) const {
  const int limit = std::min(max_count, size());
  size_t bytes = kRequestHeaderBytes;
  for (int index = 0; index < limit; ++index) {
    bytes += kOrderHeaderBytes + request.orders(index).ByteSizeLong();
    if (bytes > kMaxMessageBytes) return index;
  }
  return limit;
}

}  // namespace kvkeep::client
