#pragma once

#include <string>
#include <vector>

namespace tpu::host {

// Runs a program, with no shell. If it fails or prints nothing, throws what it wrote to stderr.
std::string output_of(std::vector<std::string> command);

}  // namespace tpu::host
