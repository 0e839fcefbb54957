#include "runtime/repadding.h"

#include "runtime/runtime.h"
#include "runtime/transfer.h"

namespace tpu::runtime {
namespace {

AllocationPtr send_padded(const std::byte* elements, const ir::Node& input, Device& device,
                          const ir::Dims& shape) {
  const int64_t item = width(input.dtype), row_bytes = input.shape.back() * item;
  require_memory(device, ir::product(shape) * item);
  std::vector<std::byte> padded(ir::product(shape) * item);
  ir::for_each_row(input.shape, ir::row_major_strides(shape), [&](int64_t row, int64_t offset) {
    std::copy_n(elements + row * row_bytes, row_bytes, padded.data() + offset * item);
  });
  return std::make_shared<Allocation>(send(device, padded.data(), input.dtype, shape), device,
                                      input.dtype, shape);
}

// The distinct changes of shape that one launch needs. They are compiled side by side.
class Resizes {
 public:
  // Gives the step of the program that makes this change.
  size_t add(ir::DType dtype, const ir::Dims& from, const ir::Dims& to) {
    const Hash change = Hash().add(static_cast<uint64_t>(dtype)).add_all(from).add_all(to);
    const auto [entry, is_new] = steps_.try_emplace(change, steps_.size());
    if (is_new) {
      key_.add(change);
      graph_.results.push_back(
          ir::resize(graph_.parameters.emplace_back(ir::make(ir::Op::Parameter, dtype, from)), to));
    }
    return entry->second;
  }

  programs::ProgramPtr compile(bool is_counted) const {
    return Runtime::get().cache().find_or_compile({.key = key_,
                                                   .graph = [&] { return graph_; },
                                                   .splitting = programs::Splitting::ByResults,
                                                   .is_counted = is_counted},
                                                  str("a buffer of ", graph_.parameters[0].shape(),
                                                      " is needed as ", graph_.results[0].shape()));
  }

 private:
  Hash key_ = Hash().add("repad");
  std::unordered_map<Hash, size_t> steps_;
  ir::Graph graph_;
};

}  // namespace

std::vector<AllocationPtr> padded_as(const std::vector<const ir::Node*>& inputs,
                                     const std::vector<ir::Type>& types, bool for_new_program) {
  std::vector<AllocationPtr> allocations;
  allocations.reserve(inputs.size());
  Resizes resizes;
  // Each input that is to be copied, and the step that does it.
  std::vector<std::pair<size_t, size_t>> copies;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Data& data = data_of(inputs[i]);
    AllocationPtr& allocation = allocations.emplace_back(data.allocation());
    if (allocation->shape() == types[i].shape) continue;
    Device& device = allocation->device();
    if (data.source == Data::Source::Host)
      device.uploads.note_padded(types[i].dtype, inputs[i]->shape);
    if (const HostBytes elements = data.elements()) {
      allocation = send_padded(elements.get(), *inputs[i], device, types[i].shape);
      data.set_allocation(allocation);
      data.fitted_axes = 0;
    } else {
      copies.emplace_back(i, resizes.add(types[i].dtype, allocation->shape(), types[i].shape));
    }
  }
  const programs::ProgramPtr program = copies.empty() ? nullptr : resizes.compile(!for_new_program);
  for (const auto& [i, step] : copies) {
    const auto& [dtype, shape] = types[i];
    Device& device = allocations[i]->device();
    const bool is_small = allocations[i]->bytes() <= Uploads::kSmallBytes;
    require_memory(device, ir::product(shape) * width(dtype));
    auto execution = Runtime::get().runner.execute(*program->blocks[step], device,
                                                   std::array{allocations[i]->buffer().get()});
    ++Runtime::get().diagnostics.metrics.launches;
    allocations[i] = std::make_shared<Allocation>(std::move(execution.outputs[0]), device, dtype,
                                                  shape, allocations[i]->origin());
    // If the device fails in the copy, what replaces the buffer is lost. A small one is not worth
    // that.
    if (is_small) continue;
    data_of(inputs[i]).set_allocation(allocations[i]);
    data_of(inputs[i]).fitted_axes = 0;
  }
  return allocations;
}

}  // namespace tpu::runtime
