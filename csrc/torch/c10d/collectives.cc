#include "torch/c10d/collectives.h"

#include <bit>
#include <numeric>

#include "ir/build/math.h"
#include "runtime/collective.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/view.h"

namespace tpu::distributed {
namespace {

using namespace ir;
using at::Tensor;
using device::read;
using device::reinterpret;

Value with_rows(const Value& x) { return x.rank() == 0 ? flatten(x) : x; }
void store(const Tensor& tensor, const Value& x) {
  device::write(tensor, reshape(x, device::to_dims(tensor.sizes())));
}
int64_t total_of(const Numbers& counts) { return std::reduce(counts.begin(), counts.end()); }

Numbers counts_of(const Tensors& tensors) {
  Numbers counts;
  for (const Tensor& tensor : tensors) counts.push_back(tensor.numel());
  return counts;
}

// A TPU has no broadcast, so the other ranks add zeros. As integers, that changes no bit.
Value to_bits(const Value& x) {
  const DType bits = signed_dtype(std::min<int64_t>(width(x.dtype()), 4));
  return flatten(reinterpret(x, bits, x.bytes() / width(bits)));
}

void store_bits(const Tensor& tensor, const Value& bits) {
  store(tensor, reinterpret(bits, device::to_dtype(tensor.scalar_type()), tensor.numel()));
}

// One after another, each extended to `room` elements unless that is negative.
Value joined(const Tensors& tensors, int64_t room = -1) {
  Values parts;
  for (const Tensor& tensor : tensors)
    parts.push_back(resize(flatten(read(tensor)), {room < 0 ? tensor.numel() : room}));
  return concat(parts, 0);
}

// Where each of `counts` begins, as run-time scalars.
Value starts_of(const Numbers& counts) {
  Values starts;
  int64_t start = 0;
  for (const int64_t count : counts)
    starts.push_back(flatten(integer_scalar(std::exchange(start, start + count), DType::S32)));
  return concat(starts, 0);
}

Op combiner_of(const c10d::ReduceOp& op, DType dtype) {
  using enum c10d::ReduceOp::RedOpType;
  const bool sums = op.op_ == SUM || op.op_ == AVG || op.op_ == PREMUL_SUM;
  TORCH_CHECK(sums || !is(dtype, kComplex),
              "complex tensors can only be summed or averaged across ranks");
  TORCH_CHECK(op.op_ != AVG || dtype != DType::Bool, "Cannot use ReduceOp.AVG with boolean inputs");
  if (sums) return dtype == DType::Bool ? Op::Max : Op::Add;
  if (op.op_ == PRODUCT) return Op::Mul;
  TORCH_CHECK_NOT_IMPLEMENTED(dtype != DType::U64,
                              "uint64 tensors can only be summed or multiplied across ranks");
  if (op.op_ == MIN || op.op_ == MAX) return op.op_ == MIN ? Op::Min : Op::Max;
  TORCH_CHECK(is(dtype, kBitwise), "a bitwise ReduceOp needs integers or booleans, but got ",
              info(dtype).name);
  return op.op_ == BAND ? Op::And : op.op_ == BOR ? Op::Or : Op::Xor;
}

Value premultiplied(const Value& x, const c10d::ReduceOp& op) {
  const auto* given = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK(given != nullptr, "ReduceOp.PREMUL_SUM needs its factor");
  const DType dtype = wide(x.dtype());
  const Value factor = given->tensor_factor.defined()
                           ? reshape(read(given->tensor_factor, dtype), {})
                           : device::to_value(given->double_factor, dtype);
  return convert(widen(x) * factor, x.dtype());
}

void require_parts(const Tensor& whole, const Tensor& part, int64_t count) {
  TORCH_CHECK_VALUE(whole.numel() == count * part.numel(), current_origin(),
                    " expected one tensor to have ", count,
                    " times the elements of the other, but got sizes ", whole.sizes(), " and ",
                    part.sizes());
}

}  // namespace

Collectives Collectives::unfused() const {
  if (runtime::fusing()) runtime::cut(device_);
  Collectives alone = *this;
  alone.may_fuse_ = false;
  return alone;
}

Value Collectives::run(Kind kind, Value x, Op combiner) const {
  if (group_.size() == 1) return x;
  const Collective collective{kind, combiner, 0, group_.size()};
  if (x.numel() == 0) return zeros(exchange(collective, x).shape(), x.dtype());
  if (may_fuse_ && runtime::fusing() && !group_.is_local())
    return runtime::record_collective(device_, group_, collective, x);
  return runtime::run_alone(device_, group_, collective, std::move(x));
}

Value Collectives::run(Kind kind, Value x, const c10d::ReduceOp& op) const {
  const DType dtype = x.dtype();
  const Op combiner = combiner_of(op, dtype);
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) x = premultiplied(x, op);
  if (is(dtype, kComplex)) {
    x = flatten(reinterpret(x, real_dtype(dtype), 2 * x.numel()));
  } else if (width(dtype) == 1 && !is(dtype, kInteger)) {
    x = convert(x, dtype == DType::Bool ? DType::U8 : DType::F32);
  }
  x = run(kind, std::move(x), combiner);
  if (op.op_ == c10d::ReduceOp::AVG)
    x = convert(widen(x) / integer_constant(group_.size(), wide(x.dtype())), x.dtype());
  return is(dtype, kComplex) ? reinterpret(x, dtype, x.numel() / 2) : convert(x, dtype);
}

Value Collectives::is_rank(int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < group_.size(), current_origin(), ": there is no rank ",
                    rank, " among ", group_.size());
  return integer_scalar(rank == group_.rank() ? 1 : 0, DType::Bool);
}

void Collectives::require_one_each(const Tensors& tensors) const {
  TORCH_CHECK_VALUE(std::ssize(tensors) == group_.size(), current_origin(),
                    " expected a tensor for each of ", group_.size(), " ranks, but got ",
                    tensors.size());
}

void Collectives::all_reduce(const Tensor& tensor, const c10d::ReduceOp& op) const {
  store(tensor, run(Kind::AllReduce, with_rows(read(tensor)), op));
}

void Collectives::reduce(const Tensor& tensor, const c10d::ReduceOp& op, int64_t root) const {
  const Value is_root = is_rank(root), total = run(Kind::AllReduce, with_rows(read(tensor)), op);
  store(tensor, where(is_root, total, reshape(read(tensor), total.shape())));
}

void Collectives::broadcast(const Tensor& tensor, int64_t root) const {
  Value own = where(is_rank(root), to_bits(read(tensor)), 0);
  if (group_.size() > 1) store_bits(tensor, run(Kind::AllReduce, std::move(own)));
}

void Collectives::all_gather(const Tensor& output, const Tensor& input) const {
  require_parts(output, input, group_.size());
  store(output, run(Kind::AllGather, with_rows(read(input))));
}

void Collectives::reduce_scatter(const Tensor& output, const Tensor& input,
                                 const c10d::ReduceOp& op) const {
  require_parts(input, output, group_.size());
  const bool by_rows = input.dim() > 0 && input.size(0) % group_.size() == 0;
  Value x = by_rows ? read(input) : flatten(read(input));
  store(output, run(Kind::ReduceScatter, std::move(x), op));
}

void Collectives::all_to_all(const Tensor& output, const Tensor& input) const {
  require_parts(output, input, 1);
  store(output, run(Kind::AllToAll, with_rows(read(input))));
}

void Collectives::all_gather(const Tensors& outputs, const Tensor& input) const {
  require_one_each(outputs);
  require_parts(outputs[group_.rank()], input, 1);
  const int64_t room = std::ranges::max(counts_of(outputs));
  Value own = joined({input}, room);
  const Value all = run(Kind::AllGather, std::move(own));
  for (int64_t rank = 0; rank < group_.size(); ++rank)
    store(outputs[rank], narrow(all, 0, rank * room, outputs[rank].numel()));
}

void Collectives::reduce_scatter(const Tensor& output, const Tensors& inputs,
                                 const c10d::ReduceOp& op) const {
  require_one_each(inputs);
  require_parts(inputs[group_.rank()], output, 1);
  const Value own =
      run(Kind::ReduceScatter, joined(inputs, std::ranges::max(counts_of(inputs))), op);
  store(output, resize(flatten(own), {output.numel()}));
}

void Collectives::gather(const Tensors& outputs, const Tensor& input, int64_t root) const {
  is_rank(root);
  if (root == group_.rank()) require_one_each(outputs);
  for (const Tensor& output : outputs) require_parts(output, input, 1);
  const Value all = unfused().run(Kind::AllGather, flatten(read(input)));
  for (int64_t rank = 0; rank < std::ssize(outputs); ++rank)
    store(outputs[rank], narrow(all, 0, rank * input.numel(), input.numel()));
  unfused();
}

void Collectives::scatter(const Tensor& output, const Tensors& inputs, int64_t root) const {
  is_rank(root);
  if (root == group_.rank()) require_one_each(inputs);
  for (const Tensor& input : inputs) require_parts(input, output, 1);
  const Collectives alone = unfused();
  const DType dtype = device::to_dtype(output.scalar_type());
  Value all = to_bits(root == group_.rank() ? joined(inputs)
                                            : zeros({group_.size() * output.numel()}, dtype));
  store_bits(output, alone.run(Kind::ReduceScatter, std::move(all)));
  unfused();
}

// Every part travels in equal room. That is a power of two, and the counts are run-time scalars,
// so that other counts seldom compile anything.
Value Collectives::exchange_rows(const std::function<Value()>& rows, const Numbers& received,
                                 const Numbers& sent) const {
  const Collectives alone = unfused();
  Numbers counts = sent;
  counts.insert(counts.end(), received.begin(), received.end());
  const std::vector<Numbers> all = collectives::Agreement::share_counts(group_, counts);
  const int64_t size = group_.size();
  int64_t most = 8;
  for (int64_t from = 0; from < size; ++from) {
    for (int64_t to = 0; to < size; ++to) {
      TORCH_CHECK_VALUE(all[from][to] == all[to][size + from], current_origin(), ": rank ", from,
                        " sends ", all[from][to], " to rank ", to, ", which expects ",
                        all[to][size + from]);
      most = std::max(most, all[from][to]);
    }
  }
  const auto room = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(most)));
  const Value taken = flatten(unsqueeze(starts_of(sent), 1) + iota({size, room}, 1, DType::S32));
  Value packed = ir::gather(rows(), {0}, {taken});
  const Value parts = alone.run(Kind::AllToAll, std::move(packed));

  const Value row = iota({total_of(received)}, 0, DType::S32), starts = starts_of(received);
  const Value sender = sum(convert(unsqueeze(row, 1) >= starts, DType::S32), {1}) - 1;
  return ir::gather(
      parts, {0},
      {sender * integer_constant(room, DType::S32) + row - ir::gather(starts, {0}, {sender})});
}

void Collectives::all_to_all(const Tensor& output, const Tensor& input, const Numbers& received,
                             const Numbers& sent) const {
  const auto counts = [&](const Tensor& tensor, const Numbers& given) {
    TORCH_CHECK_VALUE(tensor.dim() > 0, current_origin(),
                      " cannot split a tensor with no dimensions");
    Numbers all = given.empty() ? Numbers(group_.size(), tensor.size(0) / group_.size()) : given;
    TORCH_CHECK_VALUE(std::ssize(all) == group_.size() && total_of(all) == tensor.size(0) &&
                          std::ranges::min(all) >= 0,
                      current_origin(), " cannot split ", tensor.size(0), " rows among ",
                      group_.size(), " ranks as ", str(all));
    return all;
  };
  const Numbers to_receive = counts(output, received), to_send = counts(input, sent);
  TORCH_CHECK_VALUE(output.sizes().slice(1) == input.sizes().slice(1), current_origin(),
                    " expected rows of one shape, but got sizes ", output.sizes(), " and ",
                    input.sizes());
  // In a graph that all ranks run, parts that are equal here are so everywhere.
  const auto is_even = [&](const Numbers& all) {
    return std::ranges::count(all, to_send[0]) == group_.size();
  };
  if (runtime::Executor::current().fuses_collectives && is_even(to_send) && is_even(to_receive))
    return all_to_all(output, input);
  store(output, exchange_rows([&] { return read(input); }, to_receive, to_send));
  unfused();
}

void Collectives::all_to_all(const Tensors& outputs, const Tensors& inputs) const {
  require_one_each(outputs);
  require_one_each(inputs);
  const Value all =
      exchange_rows([&] { return joined(inputs); }, counts_of(outputs), counts_of(inputs));
  int64_t start = 0;
  for (const Tensor& output : outputs)
    store(output, narrow(all, 0, std::exchange(start, start + output.numel()), output.numel()));
  unfused();
}

}  // namespace tpu::distributed
