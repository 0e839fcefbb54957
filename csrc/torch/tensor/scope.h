// The names that users give to parts of their code, for traces and dumps.
#pragma once

#include <string>

namespace tpu::device {

// Each is of this thread. `scope` is a whole path, such as "encoder/attention", or empty.
std::string exchange_scope(std::string scope);
// The name of an op after the scope's. The result lives as long as the process.
const char* in_scope(const char* op);

}  // namespace tpu::device
