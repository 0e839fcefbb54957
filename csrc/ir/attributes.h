// What a node holds besides its operands. Each struct is named after the op that has it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <variant>

#include "ir/dims.h"
#include "ir/op.h"
#include "support/hash.h"

// Lists a struct's fields, from which its hash and its text follow.
#define TPU_FIELDS(...)                                         \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace tpu::ir {

struct Graph;
// A closed graph inside a node. Its parameters stand for the node's operands, all of them and in
// their order, and it uses nothing else from outside.
using Region = std::shared_ptr<const Graph>;

// What an Op::Data node stands for. Only the runtime knows what is inside.
class Resource {
 public:
  virtual ~Resource() = default;
};

struct Type {
  DType dtype;
  Dims shape;
  TPU_FIELDS(dtype, shape)
};

// How many bfloat16 passes a TPU spends on a float32 product: one, three or six.
enum class Precision : uint8_t { Default, High, Highest };

// Inverse transforms divide by the length.
enum class Transform : uint8_t { Forward, Inverse, RealForward, RealInverse };

enum class Violation : uint8_t {
  IndexOutOfRange,
  DivisionByZero,
  BadProbabilities,
  BadDeviation,
  BadValue,
  FailedAssertion
};

// How a window slides along one axis. `low` and `high` pad its ends, and may be negative. All that
// `high` decides is the count of positions, so it is no part of a program's structure.
struct Slide {
  int64_t size = 1, stride = 1, dilation = 1, low = 0, high = 0;
  int64_t input_dilation = 1;
  TPU_FIELDS(size, stride, dilation, low, high, input_dilation)

  int64_t span() const { return (size - 1) * dilation + 1; }
  int64_t positions(int64_t length) const;
};
// One for each of the trailing axes.
using Slides = std::vector<Slide>;

// A function that arrives as StableHLO text, such as a Pallas kernel that JAX exported.
struct Foreign {
  // A hash of the texts, for which it stands in the keys of programs.
  int64_t id;
  // Each defines the function symbol(id), and any helpers, whose names begin with that. The
  // portable one has its kernels interpreted, and may be empty where TPU kernels run.
  std::string for_tpu, portable;
  double flops = 0;
  // Equal for the exports of one function at all sizes.
  int64_t family = 0;
  TPU_FIELDS(id)

  static std::string symbol(int64_t id) { return "foreign_" + std::to_string(id); }
};

// One of the ways in which the ranks of a group exchange values.
struct Collective {
  // Values are split and joined along their first axis. Permute sends from rank 0 to rank 1.
  enum class Kind : uint8_t { AllReduce, AllGather, ReduceScatter, AllToAll, Permute };

  Kind kind;
  // Add, Mul, Max, Min, And, Or or Xor.
  Op combiner = Op::Add;
  // The id of the group, or 0 if the program is this collective alone; and its number of ranks.
  int64_t group = 0, size = 1;
  // The replicas of the program, group after group. Empty until the program is compiled.
  Numbers replicas;
  TPU_FIELDS(kind, combiner, group, size, replicas)

  bool reduces() const { return kind == Kind::AllReduce || kind == Kind::ReduceScatter; }
};

namespace attr {

struct Data {
  std::shared_ptr<Resource> resource;
};

// Of a Constant or a Scalar: the number as its dtype stores it.
struct Literal {
  uint64_t bits;
  TPU_FIELDS(bits)
};

// Of a 32-bit Scalar whose number is asked for only when its program is about to be launched.
struct Late {
  std::shared_ptr<const std::function<uint32_t()>> number;
};

// Of a Slice or an Update. Like sizes, these may change without changing a program's structure.
struct Offsets {
  Dims start;
  TPU_FIELDS(start)
};

struct Transpose {
  Dims permutation;
  TPU_FIELDS(permutation)
};

// The axes of the result that are the operand's.
struct Broadcast {
  Dims axes;
  TPU_FIELDS(axes)
};

struct Concat {
  int64_t axis;
  TPU_FIELDS(axis)
};

struct Reverse {
  Dims axes;
  TPU_FIELDS(axes)
};

struct Reduce {
  Op combiner;
  Dims axes;
  TPU_FIELDS(combiner, axes)
};

struct Scan {
  Op combiner;
  int64_t axis;
  TPU_FIELDS(combiner, axis)
};

struct Sort {
  int64_t axis;
  bool descending;
  TPU_FIELDS(axis, descending)
};

// Of a Matmul or a RaggedMatmul. A transposed operand has its last two axes swapped as it is read.
struct Matmul {
  bool transposed_a, transposed_b;
  Precision precision;
  TPU_FIELDS(transposed_a, transposed_b, precision)
};

struct Gather {
  Dims axes;
  TPU_FIELDS(axes)
};

struct Scatter {
  Op combiner;
  Dims axes;
  TPU_FIELDS(combiner, axes)
};

struct Convolve {
  Slides slides;
  Precision precision;
  int64_t channel_groups, batch_groups;
  TPU_FIELDS(slides, precision, channel_groups, batch_groups)
};

// Of a Pool or an ArgPool.
struct Pool {
  Op combiner;
  Slides slides;
  TPU_FIELDS(combiner, slides)
};

struct Fft {
  Transform transform;
  TPU_FIELDS(transform)
};

// A factorisation of its first operand, or a product of the second with such factors or their
// inverse. All operands have one batch. Pivots, scales and values are rows: [..., 1, count].
struct Linalg {
  enum class Kind : uint8_t {
    Cholesky,     // Gives the factor.
    Lu,           // Gives the factors and the pivots.
    Householder,  // Gives the reflectors and the scales.
    Eigh,         // Gives the values, and perhaps the vectors.
    Svd,          // Gives the values, and perhaps the left and the adjoint of the right vectors.
    SolveTriangular,
    SolveLu,  // The pivots come third.
    Reflect,  // The scales come third.
  };

  Kind kind;
  bool upper, unit_diagonal, adjoint, pivoting, has_vectors, is_full;
  TPU_FIELDS(kind, upper, unit_diagonal, adjoint, pivoting, has_vectors, is_full)

  bool applies_factors() const { return kind >= Kind::SolveTriangular; }
};

// The first operands are the state, of which the body gives the next. The others stay as they are.
struct Loop {
  Region condition, body;
  TPU_FIELDS(condition, body)
};

// The first operand chooses which region runs.
struct Branch {
  Region if_true, if_false;
  TPU_FIELDS(if_true, if_false)
};

struct Call {
  std::shared_ptr<const Foreign> function;
  std::vector<Type> results;
  // Those that the function was exported for, of each operand and then of each result. Values are
  // cut or extended with zeros to fit. If there are none, they fit as they are.
  std::vector<Dims> own_shapes;
  // It changes with sizes that the rest of its program pads, so it gets a block of its own.
  bool stands_alone = false;
  TPU_FIELDS(function, results, own_shapes, stands_alone)
};

struct Result {
  int64_t index;
  TPU_FIELDS(index)
};

// See ir::Attention.
struct Attention {
  int64_t behind, ahead;
  Precision precision;
  bool has_bias, has_key_count, has_dropout, has_positions, has_segments;
  bool is_gradient, has_bias_grad;
  TPU_FIELDS(behind, ahead, precision, has_bias, has_key_count, has_dropout, has_positions,
             has_segments, is_gradient, has_bias_grad)
};

// See ir::PagedAttention.
struct PagedAttention {
  int64_t window;
  Precision precision;
  bool has_soft_cap, has_sinks;
  TPU_FIELDS(window, precision, has_soft_cap, has_sinks)
};

// See ir::PackedMatmul.
struct PackedMatmul {
  int64_t bits, group, block_rows;
  Precision precision;
  bool high_first, has_offsets, is_ragged;
  // The bits of float32 numbers.
  Numbers code_book;
  TPU_FIELDS(bits, group, block_rows, precision, high_first, has_offsets, is_ragged, code_book)
};

struct Check {
  Violation violation;
  // The user's own words for it; optional.
  std::shared_ptr<const std::string> message;
  TPU_FIELDS(violation)
};

// A function that a platform has registered with its plugin, which alone knows what the `settings`
// mean. If it works `in_place`, the result shares the buffer of the first operand.
struct Kernel {
  const char* name;
  Numbers settings;
  bool in_place;
  TPU_FIELDS(name, settings, in_place)
};

}  // namespace attr

using Attributes =
    std::variant<std::monostate, attr::Data, attr::Literal, attr::Late, attr::Offsets,
                 attr::Transpose, attr::Broadcast, attr::Concat, attr::Reverse, attr::Reduce,
                 attr::Scan, attr::Sort, attr::Matmul, attr::Gather, attr::Scatter, attr::Convolve,
                 attr::Pool, attr::Fft, attr::Loop, attr::Branch, attr::Call, attr::Result,
                 attr::Attention, attr::PagedAttention, attr::PackedMatmul, attr::Check,
                 attr::Kernel, attr::Linalg, Collective>;

void add_attributes(Hash& hash, const Attributes& attributes);
// Such as "combiner=Add, axes=[0, 1]".
std::string to_text(const Attributes& attributes);

}  // namespace tpu::ir
