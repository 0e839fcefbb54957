// The place of this process among the ranks of a job.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tpu::platform {

// Gives a variable's value, or nothing if it is unset or blank.
using Environment = std::function<std::optional<std::string>(const char* name)>;

struct Placement {
  int local_rank = 0, local_size = 1;
  int host = 0, host_count = 1;
  // Their names, in order, if the ranks have told one another.
  std::vector<std::string> hosts;

  // From torchrun's variables. Nothing for a lone process.
  static std::optional<Placement> of(const Environment& environment);
  // From the name of each rank's host.
  static Placement of(int rank, const std::vector<std::string>& host_of_rank);
};

// Nothing unless it is a whole number, and not negative.
std::optional<int> to_number(const std::optional<std::string>& text);

}  // namespace tpu::platform
