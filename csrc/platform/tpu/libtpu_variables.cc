#include "platform/tpu/libtpu_variables.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "support/error.h"

namespace tpu::platform {
namespace {

using Bounds = std::vector<int>;

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> items;
  for (size_t start = 0;
       (start = text.find_first_not_of(separators, start)) != std::string::npos;) {
    const size_t end = text.find_first_of(separators, start);
    items.emplace_back(text.substr(start, end - start));
    start = end;
  }
  return items;
}

std::optional<Bounds> numbers(const Environment& environment, const char* name) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  Bounds all;
  for (const std::string& item : split(*text, ", xX")) {
    const auto number = to_number(item);
    if (!number || *number > 1024)
      fail(name, " is \"", *text, "\"; set it to whole numbers, such as 2,2,1");
    all.push_back(*number);
  }
  return all;
}

int base_port(const Environment& environment) {
  constexpr int kUsual = 8476, kHighest = 65000;
  const auto text = environment("TORCH_TPU_BASE_PORT");
  const int port = text ? to_number(*text).value_or(0) : kUsual;
  TPU_REQUIRE(port > 0 && port <= kHighest, "TORCH_TPU_BASE_PORT is \"", text.value_or(""),
              "\"; set it to a port from 1 to ", kHighest);
  return port;
}

// A launcher may give the address of each rank, in their order.
std::vector<std::string> given_addresses(const Environment& environment, int ranks) {
  constexpr const char* kName = "TORCH_TPU_SLICEBUILDER_ADDRESSES";
  const std::string text = environment(kName).value_or("");
  std::vector<std::string> addresses = split(text, ", ");
  const auto has_port = [](const std::string& address) {
    return address.find(':') != std::string::npos &&
           to_number(address.substr(address.rfind(':') + 1));
  };
  TPU_REQUIRE(addresses.empty() ||
                  (std::ssize(addresses) == ranks && std::ranges::all_of(addresses, has_port)),
              kName, " is \"", text, "\"; set it to a host:port for each of the ", ranks, " ranks");
  return addresses;
}

int64_t volume(const Bounds& bounds) {
  return std::reduce(bounds.begin(), bounds.end(), int64_t{1}, std::multiplies());
}

// Slices grow by doubling their shortest side. v5e and v6e are flat, and the rest are solid.
Bounds usual_slice(const std::string& generation, int chips) {
  const bool flat = generation == "v5e" || generation == "v6e" || generation == "v3";
  Bounds bounds{1, 1, 1};
  while (volume(bounds) < chips) {
    const auto sides = std::span(bounds).first(flat || volume(bounds) < 4 ? 2 : 3);
    *std::min_element(sides.rbegin(), sides.rend()) *= 2;
  }
  return bounds;
}

Bounds process_bounds(const Placement& placement, const std::string& generation,
                      const Environment& environment) {
  const int per_chip = generation == "v7" ? 2 : 1;
  const int ranks = placement.local_size * placement.host_count;
  const auto completed = [&](Bounds bounds) {
    bounds.resize(std::max<size_t>(bounds.size(), 3), 1);
    if (bounds.size() == 3 && per_chip > 1) bounds.push_back(per_chip);
    return bounds;
  };
  if (const auto chosen = numbers(environment, "TORCH_TPU_TOPOLOGY")) {
    TPU_REQUIRE(volume(completed(*chosen)) == ranks, "TORCH_TPU_TOPOLOGY describes ",
                volume(completed(*chosen)), " devices, but the job has ", ranks, " ranks");
    return completed(*chosen);
  }

  // The host's own description holds unless the job uses only a part of the slice.
  std::vector<Bounds> candidates;
  if (auto bounds = numbers(environment, "TPU_CHIPS_PER_HOST_BOUNDS")) {
    const Bounds hosts = numbers(environment, "TPU_HOST_BOUNDS").value_or(Bounds());
    for (size_t axis = 0; axis < std::min(hosts.size(), bounds->size()); ++axis)
      (*bounds)[axis] *= hosts[axis];
    candidates.push_back(*bounds);
  }
  if (const auto slice = numbers(environment, "TPU_TOPOLOGY")) candidates.push_back(*slice);
  candidates.push_back(usual_slice(generation, ranks / per_chip));
  for (const Bounds& bounds : candidates) {
    if (volume(completed(bounds)) == ranks) return completed(bounds);
  }
  fail("no usual slice of ", generation, " chips has ", ranks,
       " devices. Start a power of two of ranks, or set TORCH_TPU_TOPOLOGY to the slice, such as "
       "4x4x12");
}

}  // namespace

std::vector<int> visible_chips(const std::vector<Chip>& chips, const Environment& environment) {
  for (const char* name : {"TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"}) {
    const auto chosen = numbers(environment, name);
    if (!chosen) continue;
    for (const int chip : *chosen)
      TPU_REQUIRE(chip < std::ssize(chips), name, " names chip ", chip, ", but this host has ",
                  chips.size());
    return *chosen;
  }
  std::vector<int> all(chips.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::map<std::string, std::string> libtpu_variables(const std::vector<Chip>& chips,
                                                    const Environment& environment) {
  const std::vector<int> visible = visible_chips(chips, environment);
  if (visible.size() == chips.size()) return {};
  TPU_REQUIRE(!visible.empty(), "TPU_VISIBLE_CHIPS names no chip");
  const Bounds bounds = process_bounds({.local_size = static_cast<int>(visible.size())},
                                       chips[0].generation, environment);
  const std::string all = join(bounds, ","), one = join(Bounds(bounds.size(), 1), ",");
  const int port = base_port(environment) + visible[0];
  return {{"TPU_VISIBLE_CHIPS", join(visible, ",")},
          {"TPU_VISIBLE_DEVICES", join(visible, ",")},
          {"TPU_CHIPS_PER_PROCESS_BOUNDS", all},
          {"TPU_CHIPS_PER_HOST_BOUNDS", all},
          {"TPU_PROCESS_BOUNDS", one},
          {"TPU_HOST_BOUNDS", one},
          {"CLOUD_TPU_TASK_ID", "0"},
          {"TPU_PROCESS_PORT", str(port)},
          {"TPU_PROCESS_ADDRESSES", str("localhost:", port)},
          {"ALLOW_MULTIPLE_LIBTPU_LOAD", "1"}};
}

std::map<std::string, std::string> libtpu_variables(const Placement& placement,
                                                    const std::vector<Chip>& chips,
                                                    const Environment& environment) {
  const std::vector<int> visible = visible_chips(chips, environment);
  // A launcher may already have given each process its one chip.
  const bool assigned = visible.size() == 1 && chips.size() > 1;
  TPU_REQUIRE(assigned || placement.local_size <= std::ssize(visible), "this host runs ",
              placement.local_size, " ranks, but has ", visible.size(),
              " TPU devices for them. Start one process for each device");
  const int chip = visible[assigned ? 0 : placement.local_rank];

  std::vector<std::string> hosts = split(environment("TPU_WORKER_HOSTNAMES").value_or(""), ", ");
  int host = to_number(environment("TPU_WORKER_ID")).value_or(placement.host);
  if (placement.host_count == 1) {
    hosts = {"localhost"};
    host = 0;
  } else if (std::ssize(hosts) != placement.host_count) {
    hosts = placement.hosts;
    host = placement.host;
  }
  std::vector<std::string> addresses =
      given_addresses(environment, placement.local_size * placement.host_count);
  if (addresses.empty()) {
    TPU_REQUIRE(
        host < std::ssize(hosts), "the job runs on ", placement.host_count,
        " hosts whose names are not known yet. Call torch.distributed.init_process_group before "
        "the first tensor on \"tpu\", or list the hosts in TPU_WORKER_HOSTNAMES");
    // Ports follow chips, so that jobs on other chips of the same host do not clash.
    const int first_port = base_port(environment) + (assigned || hosts.size() > 1 ? 0 : visible[0]);
    for (const std::string& name : hosts) {
      for (int rank = 0; rank < placement.local_size; ++rank)
        addresses.push_back(str(name, ':', first_port + rank));
    }
  }
  const int task = host * placement.local_size + placement.local_rank;
  TPU_REQUIRE(task < std::ssize(addresses), "this is host ", host, ", but the job has ",
              placement.host_count);
  const std::string& own = addresses[task];

  const Bounds bounds = process_bounds(placement, chips[0].generation, environment);
  const std::string all = join(bounds, ","), one = join(Bounds(bounds.size(), 1), ",");
  // Without these, the ranks hang as they connect, or when their programs differ. The last comes
  // after the user's, since importing JAX adds its opposite to those.
  const auto given = environment("LIBTPU_INIT_ARGS");
  const std::string flags =
      str("--slicebuilder_use_insecure_grpc=true --undefok=slicebuilder_use_insecure_grpc ",
          given ? *given + ' ' : "", "--xla_tpu_use_enhanced_launch_barrier=false");
  return {{"TPU_VISIBLE_CHIPS", str(chip)},
          {"TPU_VISIBLE_DEVICES", str(chip)},
          {"TPU_CHIPS_PER_PROCESS_BOUNDS", one},
          {"TPU_CHIPS_PER_HOST_BOUNDS", one},
          {"TPU_PROCESS_BOUNDS", all},
          {"TPU_HOST_BOUNDS", all},
          {"CLOUD_TPU_TASK_ID", str(task)},
          {"TPU_PROCESS_PORT", own.substr(own.rfind(':') + 1)},
          {"TPU_PROCESS_ADDRESSES", join(addresses, ",")},
          {"ALLOW_MULTIPLE_LIBTPU_LOAD", "1"},
          {"SKIP_MEGASCALE_PJRT_CLIENT", "true"},
          {"LIBTPU_INIT_ARGS", flags}};
}

}  // namespace tpu::platform
