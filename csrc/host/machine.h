// What the runtime needs to know about this machine. Nothing here starts PJRT.
#pragma once

#include <filesystem>

#include "support/hash.h"

namespace tpu::host {

// The model and features of the CPU. Code compiled for another may not run on this one.
std::string cpu_description();

// Those that this process may use.
int core_count();

// Tells one build of a shared library from another, wherever it is installed.
Hash library_fingerprint(const std::filesystem::path& path);
Hash own_fingerprint();

// Whether the process has three quarters of the regions of memory that Linux lets it map. It takes
// time in proportion to their number.
bool is_short_of_mappings();

// Gives the system the pages of freed memory, which malloc would keep.
void release_free_heap();

}  // namespace tpu::host
