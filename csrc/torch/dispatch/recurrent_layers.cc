// PyTorch composes lstm, gru, rnn_tanh and rnn_relu of one cell for each time step, so they have no
// derivative of their own. These kernels stand above autograd, and give it one node for each layer.
// What a loop does not cover, bad arguments included, is still left to PyTorch's composition.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <numeric>

#include "torch/dispatch/composition.h"
#include "torch/dispatch/recording.h"
#include "torch/dispatch/registration.h"
#include "torch/ops/recurrent.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

using ops::Cell;
using ops::RecurrentLayer;
using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;
// Of a packed sequence. Others have none.
using BatchSizes = std::vector<int64_t>;

const char* name_of(Cell cell) {
  constexpr std::array kNames{"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"};
  return kNames[static_cast<size_t>(cell)];
}

// Records `build` as one op. Where it gives a null value, the tensor is undefined.
Tensors record(Cell cell, at::TensorList tensors, const BatchSizes& batch_sizes,
               const std::function<ir::Values(const ir::Values&, const ir::Value&)>& build) {
  // Beyond the numbers that the adapter gives to ops.
  constexpr uint32_t kFirstOp = 1 << 20;
  const c10::Device device = tensors[0].device();
  const at::Tensor sizes =
      batch_sizes.empty() ? at::Tensor() : at::tensor(batch_sizes, c10::kInt).to(device);
  const Operation operation(name_of(cell), device.index());
  Tensors results;
  translate_errors(
      [&] {
        ir::Values values;
        for (const at::Tensor& tensor : tensors) values.push_back(read(tensor));
        for (const ir::Value& value : build(values, sizes.defined() ? read(sizes) : ir::Value()))
          results.push_back(value ? to_tensor(value, device.index()) : at::Tensor());
      },
      name_of(cell));
  finish_op(device.index(), kFirstOp + static_cast<uint32_t>(cell));
  return results;
}

Tensors run(const RecurrentLayer& layer, at::TensorList operands, const BatchSizes& batch_sizes,
            bool saves) {
  return record(layer.cell, operands, batch_sizes, [&](const auto& values, const auto& sizes) {
    return layer.forward(values, sizes, saves);
  });
}

Tensors run_unrolled(const RecurrentLayer& layer, at::TensorList operands,
                     const BatchSizes& batch_sizes) {
  const bool packed = !batch_sizes.empty();
  c10::Stack stack{operands[0]};
  if (packed) stack.emplace_back(at::tensor(batch_sizes, c10::kLong));
  stack.push_back(layer.cell == Cell::Lstm ? c10::IValue(operands.slice(1, 2)) : operands[1]);
  torch::jit::push(stack, operands.slice(1 + layer.state_count()), layer.has_biases,
                   /*num_layers=*/1, /*dropout=*/0.0, /*train=*/true, layer.bidirectional);
  if (!packed) stack.emplace_back(/*batch_first=*/false);
  compose(c10::Dispatcher::singleton().findSchemaOrThrow(name_of(layer.cell),
                                                         packed ? "data" : "input"),
          &stack);
  Tensors results;
  for (const c10::IValue& result : stack) results.push_back(result.toTensor());
  return results;
}

// Runs the layer again, op by op, for a backward pass that is itself differentiated or observed.
Tensors unrolled_gradients(const RecurrentLayer& layer, Tensors operands,
                           const BatchSizes& batch_sizes, const Tensors& grads) {
  const bool create_graph = c10::GradMode::is_enabled();
  const c10::AutoGradMode with_grad(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  // An operand may be given twice, or be computed from another. Each alias has only its own share.
  for (at::Tensor& x : operands) x = x.requires_grad() ? x.alias() : x.detach().requires_grad_();
  return torch::autograd::grad(run_unrolled(layer, operands, batch_sizes), operands, grads,
                               /*retain_graph=*/create_graph, create_graph);
}

struct RecurrentLoop : torch::autograd::Function<RecurrentLoop> {
  static Tensors forward(AutogradContext* context, at::TensorList operands,
                         const RecurrentLayer& layer, const BatchSizes& batch_sizes) {
    Tensors results = run(layer, operands, batch_sizes, /*saves=*/true), saved = operands.vec();
    saved.insert(saved.end(), results.end() - layer.direction_count(), results.end());
    results.resize(1 + layer.state_count());
    context->save_for_backward(std::move(saved));
    context->saved_data = {{"cell", static_cast<int64_t>(layer.cell)},
                           {"has_biases", layer.has_biases},
                           {"projects", layer.projects},
                           {"bidirectional", layer.bidirectional},
                           {"batch_sizes", batch_sizes}};
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    auto& data = context->saved_data;
    const RecurrentLayer layer{static_cast<Cell>(data["cell"].toInt()), data["has_biases"].toBool(),
                               data["projects"].toBool(), data["bidirectional"].toBool()};
    const BatchSizes batch_sizes = data["batch_sizes"].toIntVector();
    Tensors all = context->get_saved_variables();
    const int64_t saved = std::ssize(all), count = saved - layer.direction_count();
    all.insert(all.end(), grads.begin(), grads.end());
    const auto in_loops = [&](const ir::Values& values, const ir::Value& sizes) {
      ir::Values results = layer.backward(values.slice(0, count), sizes, values.slice(count, saved),
                                          values.slice(saved, values.size()));
      for (int64_t i = 0; i < count; ++i) {
        if (!context->needs_input_grad(i)) results[i] = {};
      }
      return results;
    };
    Tensors results =
        !c10::GradMode::is_enabled() && std::ranges::all_of(all, is_plain)
            ? record(layer.cell, all, batch_sizes, in_loops)
            : unrolled_gradients(layer, {all.begin(), all.begin() + count}, batch_sizes, grads);
    // The other two arguments of `forward` have no gradient.
    results.resize(count + 2);
    return results;
  }
};

// A call of one of the ops.
class LayerStack {
 public:
  LayerStack(Cell cell, bool packed, c10::ArrayRef<c10::IValue> arguments)
      : input_(arguments[0].toTensor()), packed_(packed) {
    if (packed_) given_sizes_ = arguments[1].toTensor();
    const auto rest = arguments.slice(packed_ ? 2 : 1);
    states_ = cell == Cell::Lstm ? rest[0].toTensorVector() : Tensors{rest[0].toTensor()};
    weights_ = rest[1].toTensorVector();
    layer_ = {.cell = cell, .has_biases = rest[2].toBool(), .bidirectional = rest[6].toBool()};
    depth_ = rest[3].toInt();
    dropout_ = rest[5].toBool() ? rest[4].toDouble() : 0;
    batch_first_ = !packed_ && rest[7].toBool();
  }

  // Whether loops cover the call. Only then may it `run`.
  bool prepare() { return are_plain() && read_batch() && weights_fit(); }

  Tensors run() const {
    const int64_t directions = layer_.direction_count(), count = directions * layer_.weight_count();
    at::Tensor x = batch_first_ ? input_.transpose(0, 1) : input_;
    std::vector<Tensors> finals(states_.size());
    for (int64_t i = 0; i < depth_; ++i) {
      Tensors operands{i > 0 && dropout_ != 0 ? at::dropout(x, dropout_, /*train=*/true) : x};
      for (const at::Tensor& state : states_)
        operands.push_back(state.narrow(0, i * directions, directions));
      operands.insert(operands.end(), weights_.begin() + i * count,
                      weights_.begin() + (i + 1) * count);
      const Tensors results =
          c10::GradMode::is_enabled() && std::ranges::any_of(operands, &at::Tensor::requires_grad)
              ? RecurrentLoop::apply(at::TensorList(operands), layer_, batch_sizes_)
              : device::run(layer_, operands, batch_sizes_, /*saves=*/false);
      x = results[0];
      for (size_t j = 0; j < finals.size(); ++j) finals[j].push_back(results[1 + j]);
    }
    // In place, since a view could not be detached in place.
    Tensors results{batch_first_ ? x.transpose_(0, 1) : x};
    for (const Tensors& layers : finals) results.push_back(at::cat(layers));
    return results;
  }

 private:
  bool are_plain() const {
    const auto is_like_input = [&](const at::Tensor& x) {
      return is_plain(x) && x.device() == input_.device() && x.dtype() == input_.dtype() &&
             x.numel() > 0;
    };
    constexpr std::array kTypes{c10::kFloat, c10::kDouble, c10::kBFloat16, c10::kHalf};
    return is_like_input(input_) && std::ranges::count(kTypes, input_.scalar_type()) > 0 &&
           std::ranges::all_of(states_, is_like_input) &&
           std::ranges::all_of(weights_, is_like_input);
  }

  // Whether the input and the states agree on the batch.
  bool read_batch() {
    if (input_.dim() != (packed_ ? 2 : 3) || (packed_ && !read_batch_sizes())) return false;
    const int64_t batch = packed_ ? batch_sizes_[0] : input_.size(batch_first_ ? 0 : 1);
    return std::ssize(states_) == layer_.state_count() &&
           std::ranges::all_of(states_, [&](const at::Tensor& state) {
             return state.dim() == 3 && state.size(0) == depth_ * layer_.direction_count() &&
                    state.size(1) == batch;
           });
  }

  bool read_batch_sizes() {
    const at::Tensor& sizes = given_sizes_;
    if (!sizes.is_cpu() || at::isTensorSubclassLike(sizes) || sizes.scalar_type() != c10::kLong ||
        sizes.dim() != 1 || sizes.numel() == 0 || !sizes.is_contiguous()) {
      return false;
    }
    const int64_t* first = sizes.const_data_ptr<int64_t>();
    batch_sizes_.assign(first, first + sizes.numel());
    return std::ranges::is_sorted(batch_sizes_, std::greater()) && batch_sizes_.back() > 0 &&
           batch_sizes_[0] <= input_.size(0) &&
           std::reduce(batch_sizes_.begin(), batch_sizes_.end()) == input_.size(0);
  }

  bool weights_fit() {
    const int64_t width = states_[0].size(2), size = states_.back().size(2);
    const int64_t gates = layer_.gate_count() * size, directions = layer_.direction_count();
    layer_.projects = width != size;
    if (std::ssize(weights_) != depth_ * directions * layer_.weight_count()) return false;
    auto weight = weights_.begin();
    const auto next_is = [&](c10::IntArrayRef sizes) { return (weight++)->sizes() == sizes; };
    for (int64_t i = 0; i < depth_ * directions; ++i) {
      const int64_t features = i < directions ? input_.size(-1) : directions * width;
      if (!next_is({gates, features}) || !next_is({gates, width})) return false;
      for (int bias = 0; layer_.has_biases && bias < 2; ++bias) {
        if (!next_is({gates})) return false;
      }
      if (layer_.projects && !next_is({width, size})) return false;
    }
    return true;
  }

  at::Tensor input_, given_sizes_;
  bool packed_, batch_first_;
  Tensors states_, weights_;
  RecurrentLayer layer_{};
  int64_t depth_;
  double dropout_;
  BatchSizes batch_sizes_;
};

template <Cell kCell>
void kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  LayerStack layers(kCell, op.schema().overload_name() == "data", torch::jit::last(*stack, count));
  if (!layers.prepare()) return compose(op, stack);
  const Tensors results = layers.run();
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

template <Cell kCell>
void add(torch::Library& aten) {
  for (const char* overload : {".input", ".data"}) {
    aten.impl(str(name_of(kCell), overload).c_str(),
              torch::CppFunction::makeFromBoxedFunction<kernel<kCell>>());
  }
}

}  // namespace

void register_recurrent_layers(torch::Library& aten) {
  add<Cell::Lstm>(aten);
  add<Cell::Gru>(aten);
  add<Cell::Tanh>(aten);
  add<Cell::Relu>(aten);
}

}  // namespace tpu::device
