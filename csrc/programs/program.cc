#include "programs/program.h"

#include "host/disk_cache.h"

namespace tpu::programs {

std::string Program::serialize() const {
  host::EntryWriter entry;
  entry.list(std::array{std::ssize(result_shapes), temporary_bytes});
  entry.list(donations);
  for (const ir::Dims& shape : parameter_shapes) entry.list(shape);
  for (const ir::Dims& shape : result_shapes) entry.list(shape);
  return entry.finish(executable.serialize());
}

Program Program::deserialize(const Hash& key, std::string_view bytes, const pjrt::Client& client) {
  host::EntryReader entry(bytes);
  const auto read_shapes = [&](int64_t count) {
    std::vector<ir::Dims> shapes;
    while (std::ssize(shapes) < count) {
      const auto sizes = entry.list();
      shapes.emplace_back(sizes.begin(), sizes.end());
    }
    return shapes;
  };
  const auto header = entry.list();
  Program program{.donations = entry.list(), .temporary_bytes = header.at(1), .key = key};
  program.parameter_shapes = read_shapes(std::ssize(program.donations));
  program.result_shapes = read_shapes(header.at(0));
  program.executable = client.deserialize(entry.rest());
  return program;
}

}  // namespace tpu::programs
