// The c10d backend "tpu_dist".
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace tpu::distributed {

// The last two are Gloo backends of its own, for the hosts. `ranks` is empty for the world.
c10::intrusive_ptr<c10d::Backend> create_backend(const std::string& name,
                                                 const std::vector<int64_t>& ranks,
                                                 c10::intrusive_ptr<c10d::Store> store,
                                                 c10::intrusive_ptr<c10d::Backend> data,
                                                 c10::intrusive_ptr<c10d::Backend> talk);

}  // namespace tpu::distributed
