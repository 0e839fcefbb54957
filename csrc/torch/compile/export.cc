#include "torch/compile/export.h"

#include "ir/graph.h"
#include "runtime/executors/capture.h"
#include "runtime/runtime.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

using ir::Op;
using ir::Value;

ir::Graph capture_graph(const Operands& inputs, const Body& body) {
  const runtime::Capture capture;
  ir::Graph graph;
  Operands stand_ins;
  for (const c10::IValue& input : inputs) {
    const at::Tensor& x = input.toTensor();
    graph.parameters.push_back(make(Op::Parameter, to_dtype(x.scalar_type()), to_dims(x.sizes())));
    stand_ins.emplace_back(to_tensor(graph.parameters.back(), -1));
  }
  for (const c10::IValue& output : body(stand_ins))
    graph.results.push_back(read(output.toTensor()));
  TORCH_CHECK_NOT_IMPLEMENTED(
      capture.keys.empty(),
      "export_stablehlo cannot export random numbers; call eval() on the model first");
  return graph;
}

// A model may keep a tensor that it made, such as a table of positions. That becomes a real one,
// unless it comes from the inputs, which had no values.
void release_kept(const StorageWatch& watch) {
  for (const auto& weak : watch.made) {
    const c10::Storage storage(weak.lock());
    if (!storage || !slot_of(storage).is_captured() || slot_of(storage).failure()) continue;
    const Value value = slot_of(storage).get();
    storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
    const auto is_input = [](const ir::Node* node) { return node->op == Op::Parameter; };
    if (value && std::ranges::any_of(ir::topological_order({.results = {value}}), is_input)) {
      slot_of(storage).spoil(std::make_exception_ptr(Error(
          ErrorKind::Runtime,
          "this tensor was computed from the inputs of export_stablehlo, so it has no values")));
    } else {
      slot_of(storage).set(value);
    }
  }
}

}  // namespace

std::string export_stablehlo(const Operands& inputs, const Body& body) {
  const StorageWatch watch;
  ir::Graph graph;
  try {
    graph = capture_graph(inputs, body);
  } catch (...) {
    release_kept(watch);
    throw;
  }
  release_kept(watch);
  graph = ir::rewrite(graph, [](const ir::Node& node, const ir::Values& /*operands*/) {
    TORCH_CHECK_NOT_IMPLEMENTED(node.op != Op::Data,
                                "export_stablehlo met a tensor that is not a parameter, a buffer "
                                "or an argument. Make it one");
    return node.op == Op::Scalar ? make(Op::Constant, node.dtype, {}, {}, node.attributes)
                                 : Value();
  });
  return runtime::Runtime::get().platforms.tpu().to_stablehlo(graph, {});
}

}  // namespace tpu::device
