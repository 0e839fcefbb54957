// What libtpu must be told about the place of a rank.
#pragma once

#include <map>

#include "platform/placement.h"
#include "platform/tpu/chips.h"

namespace tpu::platform {

// The numbers of the chips that the user lets the processes of this host have.
std::vector<int> visible_chips(const std::vector<Chip>& chips, const Environment& environment);

// The variables that let a lone process leave the other chips to other jobs. None if it takes all.
std::map<std::string, std::string> libtpu_variables(const std::vector<Chip>& chips,
                                                    const Environment& environment);

// The variables that give a rank one device, and join it to the others.
std::map<std::string, std::string> libtpu_variables(const Placement& placement,
                                                    const std::vector<Chip>& chips,
                                                    const Environment& environment);

}  // namespace tpu::platform
