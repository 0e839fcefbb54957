#include "programs/block.h"

#include "host/disk_cache.h"

namespace tpu::programs {

std::string Block::serialize() const {
  host::EntryWriter entry;
  entry.list(std::array<int64_t, 3>{std::ssize(results), temporary_bytes, has_collectives});
  entry.list(donations);
  for (const auto* types : {&parameters, &results}) {
    for (auto [dtype, numbers] : *types) {
      numbers.push_back(static_cast<int64_t>(dtype));
      entry.list(numbers);
    }
  }
  return entry.finish(executable.serialize());
}

Block Block::deserialize(const Hash& key, std::string_view bytes, const pjrt::Client& client) {
  host::EntryReader entry(bytes);
  const auto read_types = [&](int64_t count) {
    std::vector<ir::Type> types;
    while (std::ssize(types) < count) {
      const auto numbers = entry.list();
      types.push_back({static_cast<ir::DType>(numbers.at(numbers.size() - 1)),
                       {numbers.begin(), numbers.end() - 1}});
    }
    return types;
  };
  const auto header = entry.list();
  Block block{.donations = entry.list(),
              .temporary_bytes = header.at(1),
              .has_collectives = header.at(2) != 0,
              .key = key};
  block.parameters = read_types(std::ssize(block.donations));
  block.results = read_types(header.at(0));
  block.executable = client.deserialize(entry.rest());
  return block;
}

}  // namespace tpu::programs
