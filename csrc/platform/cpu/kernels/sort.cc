#include "platform/cpu/kernels/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"

namespace tpu::cpu_kernels {
namespace {

// Each key's place is the number of those before it. With no branch to mispredict, that is quick.
void sort_by_counting(const uint64_t* keys, int32_t length, int32_t* positions) {
  for (int32_t i = 0; i < length; ++i) {
    int32_t place = 0;
    for (int32_t j = 0; j < i; ++j) place += keys[j] <= keys[i] ? 1 : 0;
    for (int32_t j = i + 1; j < length; ++j) place += keys[j] < keys[i] ? 1 : 0;
    positions[place] = i;
  }
}

template <class Key>
struct Item {
  Key key;
  int32_t position;

  static constexpr int64_t kFloats = sizeof(Key) / 2;
};

// A stable sort by one digit. It leaves where the items of each digit end.
template <int kBits, class Key>
void distribute(int32_t length, int shift, const auto& item_at, Item<Key>* to,
                std::array<int32_t, 1 << kBits>& ends) {
  const auto digit = [&](const Item<Key>& item) { return item.key >> shift & ((1 << kBits) - 1); };
  ends.fill(0);
  for (int32_t i = 0; i < length; ++i) ++ends[digit(item_at(i))];
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0);
  for (int32_t i = 0; i < length; ++i) {
    const Item<Key> item = item_at(i);
    to[ends[digit(item)]++] = item;
  }
}

// A pass for each digit in which the keys differ, from the lowest.
template <int kBits, class Key>
void sort_by_digits(Item<Key>* items, int32_t length, Key differing, int32_t* positions) {
  const Scratch memory(length * Item<Key>::kFloats);
  auto* moved = reinterpret_cast<Item<Key>*>(memory.data());
  std::array<int32_t, 1 << kBits> ends;
  for (int shift = 0; length > 1 && shift < static_cast<int>(std::bit_width(differing));
       shift += kBits) {
    if ((differing >> shift & ((1 << kBits) - 1)) == 0) continue;
    distribute<kBits>(length, shift, [&](int32_t i) { return items[i]; }, moved, ends);
    std::swap(items, moved);
  }
  std::ranges::transform(items, items + length, positions, &Item<Key>::position);
}

// A long row is first split by its highest digit, into parts that fit the cache and that threads
// can share. `Key` holds all the bits in which the keys differ.
template <class Key>
void sort_as(const uint64_t* keys, int32_t length, Key differing, int32_t* positions) {
  // A wide digit saves passes, and has more counts to add up.
  constexpr int kWide = 11, kNarrow = 8;
  constexpr int32_t kLeastSplit = 1 << 15, kLeastForWide = 1 << 11;
  const auto sort = [](int32_t count) {
    return count < kLeastForWide ? sort_by_digits<kNarrow, Key> : sort_by_digits<kWide, Key>;
  };
  const auto item_at = [&](int32_t i) { return Item<Key>{static_cast<Key>(keys[i]), i}; };
  const Scratch memory(length * Item<Key>::kFloats);
  auto* items = reinterpret_cast<Item<Key>*>(memory.data());
  if (length < kLeastSplit) {
    for (int32_t i = 0; i < length; ++i) items[i] = item_at(i);
    return sort(length)(items, length, differing, positions);
  }
  const int shift = std::max(static_cast<int>(std::bit_width(differing)) - kWide, 0);
  std::array<int32_t, 1 << kWide> ends;
  distribute<kWide>(length, shift, item_at, items, ends);
  parallel_for(std::ssize(ends), [&](int64_t part) {
    const int32_t first = part == 0 ? 0 : ends[part - 1], count = ends[part] - first;
    sort(count)(items + first, count, differing & ((Key{1} << shift) - 1), positions + first);
  });
}

void sort_by_radix(const uint64_t* keys, int32_t length, int32_t* positions) {
  uint64_t differing = 0;
  for (int32_t i = 0; i < length; ++i) differing |= keys[i] ^ keys[0];
  differing >> 32 == 0 ? sort_as(keys, length, static_cast<uint32_t>(differing), positions)
                       : sort_as(keys, length, differing, positions);
}

}  // namespace

void sort_positions(const uint64_t* keys, int64_t rows, int64_t length, int32_t* positions) {
  constexpr int64_t kLongestCounted = 48, kTaskKeys = 1 << 13;
  const auto sort = length <= kLongestCounted ? sort_by_counting : sort_by_radix;
  if (rows == 1) return sort(keys, static_cast<int32_t>(length), positions);
  const int64_t task_rows = kTaskKeys / length + 1;
  parallel_for((rows + task_rows - 1) / task_rows, [&](int64_t task) {
    for (int64_t row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row)
      sort(keys + row * length, static_cast<int32_t>(length), positions + row * length);
  });
}

}  // namespace tpu::cpu_kernels
