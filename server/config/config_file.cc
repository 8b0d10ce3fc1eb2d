#include "server/config/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/functional/function_ref.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/quote.h"
#include "proto/cpp/fields.h"
#include "server/config/pool_limits.h"

namespace kvkeep {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using KeyList = std::vector<std::string>;

// YAML aliases let a small file expand to exponentially many values.
constexpr int kMaxValueCount = 1 << 20;
constexpr int kMaxMergeDepth = 32;

// A quoted "<<" has the tag "!", and is an ordinary key.
bool IsMergeKey(const YAML::Node& key) { return key.Scalar() == "<<" && key.Tag() != "!"; }

// Rejects `text` unless it is a valid size, and at most 100% if it is a percentage.
absl::Status CheckPercentage(const std::string& key, const std::string& text) {
  constexpr int64_t kReferenceBytes = int64_t{1} << 40;
  KVKEEP_ASSIGN_OR_RETURN(const int64_t bytes, ParseSize(text, kReferenceBytes));
  if (bytes <= kReferenceBytes || !text.contains('%')) return absl::OkStatus();
  return InvalidArgument("%s is %s, but a percentage must be at most 100%%", key, Quote(text));
}

class ConfigParser {
 public:
  ConfigParser(const std::string& path, const std::string& absolute_path)
      : path_(path), directory_(std::filesystem::path(absolute_path).parent_path()) {}

  // Prefixes an error with the file's path and the line of `mark`.
  absl::Status AddLocation(const YAML::Mark& mark, const absl::Status& status) const {
    if (status.ok()) return status;
    return InvalidArgument("%s:%d: %s", EscapeText(path_), mark.line + 1, status.message());
  }

  absl::Status ReadRoot(const YAML::Node& node, ConfigFile& file) {
    KeyList keys;
    for (const Setting& setting : GetAllSettings()) keys.emplace_back(setting.key);
    keys.emplace_back("pools");
    return ForEachKnownEntry(node, "the file", keys, [&](size_t index, const YAML::Node& value) {
      return keys[index] == "pools" ? ReadPools(value, file)
                                    : ReadSetting(GetAllSettings()[index], value, file);
    });
  }

 private:
  using EntryVisitor =
      absl::FunctionRef<absl::Status(const YAML::Node& key, const YAML::Node& value)>;
  using KeyNormalizer = absl::FunctionRef<std::string(const std::string&)>;

  // Calls `visit` for each entry of the mapping `node`. A merge key, "<<", adds the entries of one
  // mapping or of a list of them. The mapping's own keys take precedence, followed by those of
  // earlier mappings in the list. `context` names the mapping in errors.
  absl::Status ForEachEntry(const YAML::Node& node, const std::string& context, EntryVisitor visit,
                            KeyNormalizer normalize_key, int merge_depth = 0) {
    if (node.IsNull()) return absl::OkStatus();
    if (!node.IsMap()) {
      return AddLocation(node.Mark(),
                         InvalidArgument("%s must be a YAML mapping, not %s", context,
                                         node.IsScalar() ? Quote(node.Scalar()) : "a list"));
    }
    if (merge_depth > kMaxMergeDepth) {
      return AddLocation(
          node.Mark(),
          InvalidArgument("merge keys in %s form a cycle, or nest more than %d levels deep",
                          context, kMaxMergeDepth));
    }
    std::set<std::string> visited_keys;
    std::vector<YAML::Node> merge_values;
    for (const auto& entry : node) {
      if (IsMergeKey(entry.first)) {
        merge_values.push_back(entry.second);
        continue;
      }
      visited_keys.insert(normalize_key(entry.first.Scalar()));
      KVKEEP_RETURN_IF_ERROR(visit(entry.first, entry.second));
    }
    const auto visit_if_absent = [&](const YAML::Node& key, const YAML::Node& value) {
      KVKEEP_RETURN_IF_ERROR(CountValue(value));
      return visited_keys.insert(normalize_key(key.Scalar())).second ? visit(key, value)
                                                                     : absl::OkStatus();
    };
    for (const YAML::Node& value : merge_values) {
      KVKEEP_RETURN_IF_ERROR(
          ForEachItem(value, /*accepts_list=*/true, [&](const YAML::Node& source) {
            return ForEachEntry(source, context, visit_if_absent, normalize_key, merge_depth + 1);
          }));
    }
    return absl::OkStatus();
  }

  absl::Status CountValue(const YAML::Node& node) {
    if (++value_count_ <= kMaxValueCount) return absl::OkStatus();
    return AddLocation(
        node.Mark(),
        InvalidArgument("the configuration file exceeds the limit of %d values", kMaxValueCount));
  }

  // Calls `visit` with the index in `keys` of each entry's key, and rejects unknown and duplicate
  // keys. A key may be spelled like its flag. Entries with a null value are skipped.
  absl::Status ForEachKnownEntry(const YAML::Node& node, const std::string& context,
                                 const KeyList& keys,
                                 absl::FunctionRef<absl::Status(size_t, const YAML::Node&)> visit) {
    std::set<size_t> visited_indices;
    const auto visit_known = [&](const YAML::Node& key, const YAML::Node& value) {
      const size_t index =
          std::ranges::find(keys, NormalizeName(key.Scalar()), NormalizeName) - keys.begin();
      if (index == keys.size()) {
        return AddLocation(
            key.Mark(), InvalidArgument("unknown key %s in %s; expected one of: %s",
                                        Quote(key.Scalar()), context, absl::StrJoin(keys, ", ")));
      }
      if (!visited_indices.insert(index).second) {
        return AddLocation(key.Mark(),
                           InvalidArgument("key %s appears twice in %s", keys[index], context));
      }
      return value.IsNull() ? absl::OkStatus() : visit(index, value);
    };
    return ForEachEntry(node, context, visit_known,
                        [](const std::string& key) { return NormalizeName(key); });
  }

  // Calls `visit` for each item if `accepts_list` is set and `node` is a list, or else for `node`.
  absl::Status ForEachItem(const YAML::Node& node, bool accepts_list,
                           absl::FunctionRef<absl::Status(const YAML::Node&)> visit) {
    KVKEEP_RETURN_IF_ERROR(CountValue(node));
    if (!accepts_list || !node.IsSequence()) return visit(node);
    for (const auto& item : node)
      KVKEEP_RETURN_IF_ERROR(ForEachItem(item, /*accepts_list=*/false, visit));
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> ReadScalar(const YAML::Node& node, const std::string& key,
                                         bool is_path) const {
    if (!node.IsScalar() || node.Scalar().size() > 4096) {
      return AddLocation(node.Mark(),
                         InvalidArgument("%s must be a scalar of at most 4096 bytes", key));
    }
    if (!is_path || node.Scalar().empty()) return node.Scalar();
    if (node.Scalar().starts_with('~')) {
      return AddLocation(
          node.Mark(),
          InvalidArgument("%s starts with ~, which only a shell expands; specify an absolute path",
                          key));
    }
    return directory_ / node.Scalar();
  }

  absl::Status ReadSetting(const Setting& setting, const YAML::Node& node, ConfigFile& file) {
    return ForEachItem(node, setting.is_list, [&](const YAML::Node& item) {
      KVKEEP_ASSIGN_OR_RETURN(
          const std::string text,
          ReadScalar(item, setting.key, absl::string_view(setting.value_type) == "FILE"));
      file.settings[setting.key].push_back(text);
      ServerOptions scratch_options;
      return AddLocation(item.Mark(),
                         AnnotateStatus(setting.ApplyValue(text, scratch_options), setting.key));
    });
  }

  absl::Status ReadPools(const YAML::Node& node, ConfigFile& file) {
    const auto read_pool = [&](const YAML::Node& key, const YAML::Node& value) {
      const std::string& name = key.Scalar();
      KVKEEP_RETURN_IF_ERROR(AddLocation(key.Mark(), CheckPoolName(name)));
      if (std::ranges::contains(file.pools, name, &DeclaredPool::name)) {
        return AddLocation(key.Mark(), InvalidArgument("pool %s is declared twice", name));
      }
      if (file.pools.size() == kMaxPoolCount) {
        return AddLocation(key.Mark(), InvalidArgument("pool %s exceeds the limit of %d pools",
                                                       name, kMaxPoolCount));
      }
      file.pools.push_back({name});
      return ReadMessage(value, "pool " + name, file.pools.back().spec);
    };
    return ForEachEntry(node, "pools", read_pool, [](const std::string& name) { return name; });
  }

  absl::Status ReadMessage(const YAML::Node& node, const std::string& context, Message& message) {
    const auto& type = *message.GetDescriptor();
    KeyList keys(type.field_count());
    for (int i = 0; i < type.field_count(); ++i) keys[i] = type.field(i)->name();
    return ForEachKnownEntry(node, context, keys, [&](size_t index, const YAML::Node& value) {
      const FieldDescriptor& field = *type.field(index);
      return ForEachItem(value, field.is_repeated(), [&](const YAML::Node& item) {
        return ReadField(item, context, field, message);
      });
    });
  }

  absl::Status ReadField(const YAML::Node& node, const std::string& context,
                         const FieldDescriptor& field, Message& message) {
    const std::string& key = field.name();
    const auto add_location = [&](const absl::Status& status) {
      return AddLocation(node.Mark(), AnnotateStatus(status, context));
    };
    if (field.message_type() != nullptr) {
      KVKEEP_RETURN_IF_ERROR(add_location(CheckOneofConflict(message, field)));
      const auto& reflection = *message.GetReflection();
      return ReadMessage(node, "the " + key + " of " + context,
                         field.is_repeated() ? *reflection.AddMessage(&message, &field)
                                             : *reflection.MutableMessage(&message, &field));
    }
    KVKEEP_ASSIGN_OR_RETURN(const std::string text,
                            ReadScalar(node, key, key == "config" || key == "disk_dir"));
    if (key.ends_with("size")) KVKEEP_RETURN_IF_ERROR(add_location(CheckPercentage(key, text)));
    return add_location(SetFieldFromText(message, field, text));
  }

  const std::string& path_;
  const std::filesystem::path directory_;
  int value_count_ = 0;
};

}  // namespace

absl::StatusOr<ConfigFile> ConfigFile::ParseDocument(const std::string& text,
                                                     const std::string& path,
                                                     const std::string& absolute_path) {
  ConfigParser parser(path, absolute_path);
  ConfigFile file;
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.size() > 1) {
      return parser.AddLocation(
          documents[1].Mark(),
          InvalidArgument("expected one YAML document, but a second starts here"));
    }
    if (!documents.empty()) KVKEEP_RETURN_IF_ERROR(parser.ReadRoot(documents[0], file));
  } catch (const YAML::Exception& error) {
    return parser.AddLocation(
        error.mark,
        InvalidArgument("invalid YAML (%s); check for a tab or a no-break space where plain "
                        "spaces are required, and quote a value that starts with [, *, & or %%",
                        EscapeText(error.msg)));
  }
  return file;
}

}  // namespace kvkeep
