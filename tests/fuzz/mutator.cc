#include "tests/fuzz/mutator.h"

#include <cmath>
#include <limits>
#include <memory>

#include "google/protobuf/reflection.h"

namespace kvkeep::fuzz {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

std::vector<const Field*> ListPresentFields(const Message& message) {
  std::vector<const Field*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

// Appends `message` and all its nested messages to `submessages`.
void CollectSubmessages(Message& message, std::vector<Message*>& submessages) {
  submessages.push_back(&message);
  const Reflection& reflection = *message.GetReflection();
  for (const Field* field : ListPresentFields(message)) {
    if (field->cpp_type() != Field::CPPTYPE_MESSAGE) continue;
    if (!field->is_repeated())
      CollectSubmessages(*reflection.MutableMessage(&message, field), submessages);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      CollectSubmessages(*reflection.MutableRepeatedMessage(&message, field, i), submessages);
    }
  }
}

std::unique_ptr<Message> CloneMessage(const Message& message) {
  std::unique_ptr<Message> copy(message.New());
  copy->CopyFrom(message);
  return copy;
}

class Mutator {
 public:
  Mutator(const Message& message, const Message& donor, const std::vector<std::string>& dictionary,
          std::minstd_rand& random)
      : original_(CloneMessage(message)),
        donor_(CloneMessage(donor)),
        dictionary_(dictionary),
        random_(random) {
    CollectSubmessages(*original_, donor_submessages_);
    CollectSubmessages(*donor_, donor_submessages_);
  }

  void MutateRandomSubmessage(Message& root) {
    depth_ = 0;
    submessages_.clear();
    CollectSubmessages(root, submessages_);
    MutateRandomField(SampleBernoulli(6) ? root : *PickRandomElement(submessages_));
  }

 private:
  int GenerateIndex(size_t count) { return static_cast<int>(random_() % count); }
  bool SampleBernoulli(int count) { return GenerateIndex(count) == 0; }
  template <typename List>
  typename List::value_type PickRandomElement(const List& list) {
    return *(list.begin() + GenerateIndex(list.size()));
  }

  int64_t MutateScalar(int64_t old_value) {
    const auto perturb = [&](uint64_t value) {
      return static_cast<int64_t>(value + GenerateIndex(3) - 1);
    };
    if (SampleBernoulli(3)) return perturb(old_value);
    if (!SampleBernoulli(3)) return GenerateIndex(SampleBernoulli(2) ? 5 : 40) - 1;
    if (SampleBernoulli(3)) return GenerateIndex(4096);
    const uint64_t power =
        uint64_t{1} << (SampleBernoulli(3) ? 31 : GenerateIndex(SampleBernoulli(2) ? 32 : 64));
    return perturb(SampleBernoulli(5) ? -power : power);
  }

  double MutateScalar(double old_value) {
    if (SampleBernoulli(2))
      return static_cast<double>(
          MutateScalar(std::abs(old_value) < 1e18 ? static_cast<int64_t>(old_value) : 0));
    if (SampleBernoulli(2)) return SampleBernoulli(2) ? old_value / 2 : old_value * 2;
    return PickRandomElement(
        std::initializer_list<double>{0.5, 1e-30, 1e-320, 1e30, 1e308, HUGE_VAL, NAN});
  }

  std::string MutateScalar(std::string old_value) {
    if (old_value.empty() || !SampleBernoulli(3)) return PickRandomElement(dictionary_);
    if (SampleBernoulli(8)) {  // Tests truncation in the middle of a multibyte character.
      for (int remaining_count = GenerateIndex(600); remaining_count > 0; --remaining_count)
        old_value += "é";
      return old_value;
    }
    const size_t index = GenerateIndex(old_value.size());
    if (old_value[index] < 0) return old_value + PickRandomElement(dictionary_);
    return old_value.replace(
        index, 1,
        SampleBernoulli(2) ? PickRandomElement(dictionary_)
                           : std::string(GenerateIndex(2), static_cast<char>(GenerateIndex(128))));
  }

  template <typename T>
  T MutateValue(const T& old_value) {
    if constexpr (std::is_same_v<T, bool>) {
      return !old_value;
    } else if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(MutateScalar(static_cast<int64_t>(old_value)));
    } else if constexpr (std::is_same_v<T, float>) {
      return static_cast<float>(MutateScalar(double{old_value}));
    } else {
      return MutateScalar(old_value);
    }
  }

  template <typename T, typename Set>
  void MutateScalarField(Message& message, const Field* field,
                         T (Reflection::*get)(const Message&, const Field*) const, Set set) {
    const Reflection& reflection = *message.GetReflection();
    if (!field->is_repeated()) {
      (reflection.*set)(&message, field, MutateValue((reflection.*get)(message, field)));
      return;
    }
    const auto list = reflection.GetMutableRepeatedFieldRef<T>(&message, field);
    if (!list.empty() && !SampleBernoulli(3)) {
      const int index = GenerateIndex(list.size());
      const T old_value = list.Get(index);
      const T new_value = MutateValue(old_value);
      list.Set(index, new_value);
      if (depth_ > 0 || !SampleBernoulli(3)) return;
      // Apply the same change to all messages of this type, which keeps shapes and ids consistent.
      for (Message* submessage : submessages_) {
        if (submessage->GetDescriptor() != message.GetDescriptor()) continue;
        const auto other = reflection.GetMutableRepeatedFieldRef<T>(submessage, field);
        if (index < other.size() && other.Get(index) == old_value) other.Set(index, new_value);
      }
      return;
    }
    const T value = MutateValue(list.empty() ? T() : list.Get(list.size() - 1));
    for (int remaining_count = SampleBernoulli(4) ? GenerateIndex(40) : 1; remaining_count > 0;
         --remaining_count)
      list.Add(value);
  }

  void MutateMessageField(Message& message, const Field* field) {
    const Reflection& reflection = *message.GetReflection();
    Message& submessage = field->is_repeated() ? *reflection.AddMessage(&message, field)
                                               : *reflection.MutableMessage(&message, field);
    std::vector<Message*> candidates = donor_submessages_;
    std::erase_if(candidates, [&](auto* candidate) {
      return candidate->GetDescriptor() != submessage.GetDescriptor();
    });
    const bool copy = !candidates.empty() && !SampleBernoulli(4);
    if (copy) submessage.CopyFrom(*PickRandomElement(candidates));
    for (int remaining_count = copy ? GenerateIndex(2) : GenerateIndex(4);
         remaining_count > 0 && ++depth_ < 32; --remaining_count)
      MutateRandomField(submessage);
    if (!field->is_repeated()) return;
    const int last = reflection.FieldSize(message, field) - 1;
    for (int index = last, target_index = GenerateIndex(last + 1); index > target_index; --index) {
      reflection.SwapElements(&message, field, index, index - 1);
    }
  }

  void MutateRandomField(Message& message) {
    const Reflection& reflection = *message.GetReflection();
    const auto& type = *message.GetDescriptor();
    if (type.field_count() == 0) return;
    const std::vector<const Field*> present_fields = ListPresentFields(message);
    const Field* field = present_fields.empty() || SampleBernoulli(3)
                             ? type.field(GenerateIndex(type.field_count()))
                             : PickRandomElement(present_fields);
    if (SampleBernoulli(6)) {
      const int size = field->is_repeated() ? reflection.FieldSize(message, field) : 0;
      if (size == 0) return reflection.ClearField(&message, field);
      for (int index = GenerateIndex(size); index + 1 < size; ++index) {
        reflection.SwapElements(&message, field, index, index + 1);
      }
      return reflection.RemoveLast(&message, field);
    }
    using R = Reflection;
    switch (field->cpp_type()) {
      case Field::CPPTYPE_INT32:
        return MutateScalarField(message, field, &R::GetInt32, &R::SetInt32);
      case Field::CPPTYPE_INT64:
        return MutateScalarField(message, field, &R::GetInt64, &R::SetInt64);
      case Field::CPPTYPE_UINT32:
        return MutateScalarField(message, field, &R::GetUInt32, &R::SetUInt32);
      case Field::CPPTYPE_UINT64:
        return MutateScalarField(message, field, &R::GetUInt64, &R::SetUInt64);
      case Field::CPPTYPE_DOUBLE:
        return MutateScalarField(message, field, &R::GetDouble, &R::SetDouble);
      case Field::CPPTYPE_FLOAT:
        return MutateScalarField(message, field, &R::GetFloat, &R::SetFloat);
      case Field::CPPTYPE_BOOL:
        return MutateScalarField(message, field, &R::GetBool, &R::SetBool);
      case Field::CPPTYPE_ENUM:
        return MutateScalarField(message, field, &R::GetEnumValue, &R::SetEnumValue);
      case Field::CPPTYPE_STRING:
        return MutateScalarField(message, field, &R::GetString, &R::SetString);
      case Field::CPPTYPE_MESSAGE:
        return MutateMessageField(message, field);
    }
  }

  const std::unique_ptr<Message> original_;
  const std::unique_ptr<Message> donor_;
  std::vector<Message*> donor_submessages_;  // The submessages of `original_` and `donor_`.
  // The submessages of the mutated message, which are valid until one is added.
  std::vector<Message*> submessages_;
  const std::vector<std::string>& dictionary_;
  std::minstd_rand& random_;
  int depth_ = 0;  // Bounds the nesting of a recursive message type.
};

}  // namespace

void MutateMessage(Message& message, const Message& donor,
                   const std::vector<std::string>& dictionary, std::minstd_rand& random) {
  Mutator mutator(message, donor, dictionary, random);
  do {
    mutator.MutateRandomSubmessage(message);
  } while (random() % 3 == 0);
}

}  // namespace kvkeep::fuzz
