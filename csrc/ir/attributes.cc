#include "ir/attributes.h"

#include <ranges>

#include "ir/graph.h"
#include "support/text.h"

namespace tpu::ir {
namespace {

template <class T>
concept HasFields = requires(const T& value) { value.fields(); };
template <class T>
concept IsShared = requires { typename T::element_type; };

template <class T>
void add(Hash& hash, const T& value) {
  if constexpr (HasFields<T>) {
    std::apply([&](const auto&... fields) { (add(hash, fields), ...); }, value.fields());
  } else if constexpr (std::same_as<T, Region>) {
    hash.add(hash_of(*value));
  } else if constexpr (IsShared<T>) {
    add(hash, *value);
  } else if constexpr (std::same_as<T, const char*>) {
    hash.add(std::string_view(value));
  } else if constexpr (std::ranges::range<T>) {
    hash.add(value.size());
    for (const auto& item : value) add(hash, item);
  } else if constexpr (std::is_scalar_v<T>) {
    hash.add(static_cast<uint64_t>(value));
  }
}

template <class T>
std::string text_of(const T& value);

template <class T>
std::string fields_of(const T& value) {
  std::vector<std::string> fields;
  if constexpr (HasFields<T>) {
    std::string_view names = T::kFieldNames;
    const auto name = [&](const auto& field) {
      const size_t end = std::min(names.find(','), names.size());
      fields.push_back(str(names.substr(0, end), '=', text_of(field)));
      names.remove_prefix(std::min(end + 2, names.size()));
    };
    std::apply([&](const auto&... each) { (name(each), ...); }, value.fields());
  }
  return join(fields);
}

template <class T>
std::string text_of(const T& value) {
  if constexpr (HasFields<T>) {
    return str('{', fields_of(value), '}');
  } else if constexpr (std::same_as<T, Region>) {
    return "region";
  } else if constexpr (IsShared<T>) {
    return text_of(*value);
  } else if constexpr (std::same_as<T, Op> || std::same_as<T, DType>) {
    return str(info(value).name);
  } else if constexpr (std::is_enum_v<T>) {
    return str(static_cast<int>(value));
  } else if constexpr (std::ranges::range<T>) {
    std::vector<std::string> items;
    items.reserve(value.size());
    for (const auto& item : value) items.push_back(text_of(item));
    return str(items);
  } else {
    return str(value);
  }
}

}  // namespace

void add_attributes(Hash& hash, const Attributes& attributes) {
  std::visit([&](const auto& fields) { add(hash, fields); }, attributes);
}

std::string to_text(const Attributes& attributes) {
  return std::visit([](const auto& fields) { return fields_of(fields); }, attributes);
}

}  // namespace tpu::ir
