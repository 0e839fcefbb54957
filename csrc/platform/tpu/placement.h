// The place of this process among the ranks of a job, and what libtpu must be told about it.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "platform/tpu/chips.h"

namespace tpu::runtime {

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

// The numbers of the chips that the user lets the processes of this host have.
std::vector<int> visible_chips(const std::vector<Chip>& chips, const Environment& environment);

// The variables that give a rank one device, and join it to the others.
std::map<std::string, std::string> libtpu_variables(const Placement& placement,
                                                    const std::vector<Chip>& chips,
                                                    const Environment& environment);

}  // namespace tpu::runtime
