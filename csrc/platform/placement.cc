#include "platform/placement.h"

#include <algorithm>
#include <charconv>

namespace tpu::platform {

std::optional<int> to_number(const std::optional<std::string>& text) {
  if (!text) return std::nullopt;
  int value = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), value);
  const bool valid = error == std::errc() && end == text->data() + text->size() && value >= 0;
  return valid ? std::optional(value) : std::nullopt;
}

std::optional<Placement> Placement::of(const Environment& environment) {
  const auto local_rank = to_number(environment("LOCAL_RANK"));
  const int ranks = to_number(environment("WORLD_SIZE")).value_or(1);
  if (!local_rank || ranks <= 1) return std::nullopt;
  const int local_size =
      std::max(to_number(environment("LOCAL_WORLD_SIZE")).value_or(ranks), *local_rank + 1);
  return Placement{.local_rank = *local_rank,
                   .local_size = local_size,
                   .host = to_number(environment("RANK")).value_or(0) / local_size,
                   .host_count = (ranks + local_size - 1) / local_size};
}

Placement Placement::of(int rank, const std::vector<std::string>& host_of_rank) {
  const std::string& own = host_of_rank.at(rank);
  std::vector<std::string> hosts;
  for (const std::string& host : host_of_rank) {
    if (std::ranges::count(hosts, host) == 0) hosts.push_back(host);
  }
  return {.local_rank =
              static_cast<int>(std::count(host_of_rank.begin(), host_of_rank.begin() + rank, own)),
          .local_size = static_cast<int>(std::ranges::count(host_of_rank, own)),
          .host = static_cast<int>(std::ranges::find(hosts, own) - hosts.begin()),
          .host_count = static_cast<int>(hosts.size()),
          .hosts = hosts};
}

}  // namespace tpu::platform
