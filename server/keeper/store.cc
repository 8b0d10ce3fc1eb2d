#include "server/keeper/store.h"

namespace kvkeep {

StoreEntries ExtractTree(StoreEntries& entries, const std::string& name) {
  StoreEntries tree;
  const std::string prefix = name + "/";
  tree.insert(entries.extract(name));
  for (auto next = entries.lower_bound(prefix);
       next != entries.end() && next->first.starts_with(prefix);) {
    tree.insert(entries.extract(next++));
  }
  return tree;
}

}  // namespace kvkeep
