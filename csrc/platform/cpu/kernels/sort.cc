#include "platform/cpu/kernels/sort.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "platform/cpu/kernels/parallel.h"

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

// A pass for each byte in which the keys differ, from the lowest.
void sort_by_radix(const uint64_t* keys, int32_t length, int32_t* positions) {
  struct Item {
    uint64_t key;
    int32_t position;
  };
  std::vector<Item> items(length), moved(length);
  uint64_t differing = 0;
  for (int32_t i = 0; i < length; ++i) {
    items[i] = {keys[i], i};
    differing |= keys[i] ^ keys[0];
  }
  for (int shift = 0; shift < 64; shift += 8) {
    if ((differing >> shift & 255) == 0) continue;
    std::array<int32_t, 256> places{};
    for (const Item& item : items) ++places[item.key >> shift & 255];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
    for (const Item& item : items) moved[places[item.key >> shift & 255]++] = item;
    items.swap(moved);
  }
  std::ranges::transform(items, positions, &Item::position);
}

}  // namespace

void sort_positions(const uint64_t* keys, int64_t rows, int64_t length, int32_t* positions) {
  constexpr int64_t kLongestCounted = 48, kTaskKeys = 1 << 13;
  const auto sort = length <= kLongestCounted ? sort_by_counting : sort_by_radix;
  const int64_t task_rows = kTaskKeys / length + 1;
  parallel_for((rows + task_rows - 1) / task_rows, [&](int64_t task) {
    for (int64_t row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row)
      sort(keys + row * length, static_cast<int32_t>(length), positions + row * length);
  });
}

}  // namespace tpu::cpu_kernels
