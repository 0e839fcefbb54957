#pragma once

#include <concepts>
#include <ranges>
#include <string>
#include <string_view>

namespace tpu {

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ");

namespace detail {

template <class T>
void append(std::string& out, const T& piece) {
  if constexpr (std::convertible_to<const T&, std::string_view>) {
    out += std::string_view(piece);
  } else if constexpr (std::same_as<T, char>) {
    out += piece;
  } else if constexpr (std::ranges::range<T>) {
    out += '[' + join(piece) + ']';
  } else {
    out += std::to_string(piece);
  }
}

}  // namespace detail

// Concatenates strings, numbers and lists of them. A list prints as [1, 2].
template <class... Pieces>
std::string str(const Pieces&... pieces) {
  std::string out;
  (detail::append(out, pieces), ...);
  return out;
}

template <class Range>
std::string join(const Range& items, std::string_view separator) {
  std::string out;
  std::string_view gap;
  for (const auto& item : items) {
    out += gap;
    detail::append(out, item);
    gap = separator;
  }
  return out;
}

}  // namespace tpu
