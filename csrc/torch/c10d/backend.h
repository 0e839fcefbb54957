// The c10d backend "tpu_dist".
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace tpu::distributed {

// `gloo` is the backend's own, for the talk between hosts. `ranks` is empty for the world.
c10::intrusive_ptr<c10d::Backend> create_backend(const std::string& name,
                                                 const std::vector<int64_t>& ranks,
                                                 c10::intrusive_ptr<c10d::Store> store,
                                                 c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace tpu::distributed
