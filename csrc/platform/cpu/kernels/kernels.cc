// Turns XLA's calls into the problems that the kernels solve.
#include "platform/cpu/kernels/kernels.h"

#include <xla/ffi/api/c_api.h>

#include <bit>
#include <cstring>
#include <exception>

#include "platform/cpu/kernel_calls.h"
#include "platform/cpu/kernels/problems.h"
#include "platform/cpu/kernels/ragged.h"
#include "platform/cpu/kernels/scan.h"
#include "platform/cpu/kernels/sort.h"

namespace tpu::cpu_kernels {
namespace {

struct Buffer : XLA_FFI_Buffer {
  int64_t size(int64_t axis) const { return dims[axis < 0 ? axis + rank : axis]; }
  ir::Dims shape() const { return {dims, dims + rank}; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  std::span<const int32_t> integers() const {
    return {as<int32_t>(), static_cast<size_t>(size(0))};
  }
  // The first of the matrices that its last two axes hold.
  Matrix matrix(bool transposed) const {
    return {data, size(-1), dtype == XLA_FFI_DataType_BF16, transposed};
  }
};

// The operands and settings are as platform::CpuKernel lists them.
struct Call {
  const XLA_FFI_CallFrame& frame;

  int64_t count() const { return frame.args.size; }
  Buffer operator[](int64_t i) const { return {*static_cast<XLA_FFI_Buffer*>(frame.args.args[i])}; }
  Buffer result() const { return {*static_cast<XLA_FFI_Buffer*>(frame.rets.rets[0])}; }
  int64_t setting(int64_t i) const {
    const auto& attributes = *static_cast<const XLA_FFI_Array*>(frame.attrs.attrs[0]);
    return static_cast<const int64_t*>(attributes.data)[1 + i];
  }
  ir::DType dtype(int64_t i) const { return static_cast<ir::DType>(setting(i)); }
  bool flag(int64_t i) const { return setting(i) != 0; }
};

void matmul(const Call& in) {
  const Buffer result = in.result();
  vector_kernels().multiply({.a = in[0].matrix(in.flag(0)),
                             .b = in[1].matrix(in.flag(1)),
                             .result = result.as<float>(),
                             .rows = result.size(-2),
                             .depth = in[0].size(in.flag(0) ? -2 : -1),
                             .columns = result.size(-1),
                             .batch = ir::product(result.shape().slice(0, result.rank - 2))});
}

void ragged_matmul(const Call& in) {
  const Buffer result = in.result();
  const bool by_rows = result.rank == 2;
  const Product product{.a = in[0].matrix(!by_rows),
                        .b = in[1].matrix(by_rows && in.flag(0)),
                        .result = result.as<float>(),
                        .rows = result.size(-2),
                        .depth = in[0].size(by_rows ? 1 : 0),
                        .columns = result.size(-1)};
  const std::span sizes = in[2].integers();
  by_rows ? multiply_groups_of_rows(product, sizes) : multiply_groups_of_depth(product, sizes);
}

void convolve(const Call& in) {
  constexpr int64_t kFloor = 4, kGroups = 5, kAxes = 6, kAxisSettings = 4;
  const Buffer x = in[0], weights = in[1], result = in.result();
  const auto axis = [&](int64_t number) -> Convolution::Axis {
    if (number < 2) return {1, 1, 1, 1, 1, 0, 1};
    const int64_t at = kAxes + (number - 2) * kAxisSettings;
    return {x.size(number),     result.size(number), weights.size(number), in.setting(at),
            in.setting(at + 1), in.setting(at + 2),  in.setting(at + 3)};
  };
  int64_t next = 2;
  const auto optional = [&](int64_t flag) {
    return in.flag(flag) ? in[next++].as<const float>() : nullptr;
  };
  vector_kernels().convolve(
      {.input = x.as<float>(),
       .weights = weights.as<float>(),
       .result = result.as<float>(),
       .batch = x.size(0),
       .groups = in.setting(kGroups),
       .inputs = weights.size(1),
       .outputs = weights.size(0) / in.setting(kGroups),
       .height = axis(x.rank - 2),
       .width = axis(x.rank - 1),
       .before = optional(0),
       .scale = optional(1),
       .after = optional(2),
       .residual = optional(3),
       .floor = std::bit_cast<float>(static_cast<int32_t>(in.setting(kFloor)))});
}

Attention::Heads heads_of(const Call& in, int64_t i) {
  constexpr int64_t kLayouts = 4;
  const bool by_position = in.flag(kLayouts + i);
  const ir::Dims strides = ir::row_major_strides(in[i].shape());
  Matrix first = in[i].matrix(false);
  first.stride = strides[by_position ? 1 : 2];
  return {first, strides[0], strides[by_position ? 2 : 1]};
}

// All but its results. `next` is the operand that holds the scale.
Attention attention_of(const Call& in, int64_t next) {
  enum : uint8_t { kCausal, kBias, kDropout, kQueryByPosition = 4, kKeyByPosition };
  const auto word = [&] { return *in[next++].as<uint32_t>(); };
  const auto number = [&] { return *in[next++].as<float>(); };
  Attention a{.query = heads_of(in, 0),
              .key = heads_of(in, 1),
              .value = heads_of(in, 2),
              .batch = in[0].size(0),
              .heads = in[0].size(in.flag(kQueryByPosition) ? 2 : 1),
              .key_heads = in[1].size(in.flag(kKeyByPosition) ? 2 : 1),
              .length = in[0].size(in.flag(kQueryByPosition) ? 1 : 2),
              .depth = in[0].size(3),
              .value_depth = in[2].size(3),
              .scale = number(),
              .causal = in.flag(kCausal)};
  a.key_count = std::clamp<int64_t>(*in[next++].as<int32_t>(), 1,
                                    in[1].size(in.flag(kKeyByPosition) ? 1 : 2));
  if (in.flag(kBias)) {
    a.bias = in[next].as<float>();
    std::copy_n(in[next++].dims, 4, a.bias_shape.begin());
  }
  if (in.flag(kDropout)) a.dropout = {word(), word(), word(), word(), word(), number(), number()};
  return a;
}

void attend(const Call& in) {
  constexpr int64_t kStatistics = 3;
  Attention a = attention_of(in, 3);
  a.result = in.result().as<float>();
  if (in.flag(kStatistics)) a.log_sum_exp = a.result + a.batch * a.length * a.heads * a.value_depth;
  vector_kernels().attend(a);
}

void attend_backward(const Call& in) {
  const Attention a = attention_of(in, 5);
  const int64_t keys = in[1].size(1) * in[1].size(2) / a.key_heads;
  auto* query_grad = in.result().as<float>();
  float* key_grad = query_grad + a.batch * a.length * a.heads * a.depth;
  vector_kernels().attend_backward(a, {.output = heads_of(in, 3),
                                       .output_grad = heads_of(in, 4),
                                       .log_sum_exp = in[in.count() - 1].as<float>(),
                                       .query_grad = query_grad,
                                       .key_grad = key_grad,
                                       .value_grad = key_grad + a.batch * keys * a.heads * a.depth,
                                       .padded_keys = keys});
}

void attend_to_pages(const Call& in) {
  constexpr int64_t kScale = 5;
  const Buffer query = in[0], pages = in[1], table = in[2];
  const int64_t sinks = kScale + 1 + in.setting(2);
  vector_kernels().attend_to_pages({.query = query.as<float>(),
                                    .pages = {pages.data, in.dtype(1)},
                                    .table = table.as<int32_t>(),
                                    .ends = in[3].integers(),
                                    .lengths = in[4].integers(),
                                    .sinks = in.count() > sinks ? in[sinks].as<float>() : nullptr,
                                    .result = in.result().as<float>(),
                                    .rows = query.size(0),
                                    .heads = query.size(1),
                                    .key_heads = pages.size(3) / query.size(2),
                                    .depth = query.size(2),
                                    .page_count = pages.size(0),
                                    .page_size = pages.size(2),
                                    .table_width = table.size(1),
                                    .window = in.setting(0),
                                    .scale = *in[kScale].as<float>(),
                                    .soft_cap = in.flag(2) ? *in[kScale + 1].as<float>() : 0});
}

void packed_matmul(const Call& in) {
  enum : uint8_t { kBits = 4, kGroup, kBlockRows, kHighFirst, kOffsets, kRagged, kCodeBook };
  std::array<float, 16> book{};
  for (int i = 0; in.flag(kCodeBook) && i < 16; ++i)
    book[i] = std::bit_cast<float>(static_cast<int32_t>(in.setting(kCodeBook + 1 + i)));
  const auto elements = [&](int64_t i) { return Elements{in[i].data, in.dtype(i)}; };
  const Buffer result = in.result();
  const PackedProduct product{.x = elements(0),
                              .codes = elements(1),
                              .scales = elements(2),
                              .offsets = in.flag(kOffsets) ? elements(3) : Elements(),
                              .code_book = in.flag(kCodeBook) ? book.data() : nullptr,
                              .result = result.as<float>(),
                              .rows = result.size(0),
                              .depth = in[0].size(1),
                              .columns = result.size(1),
                              .bits = in.setting(kBits),
                              .group = in.setting(kGroup),
                              .block_rows = in.setting(kBlockRows),
                              .high_first = in.flag(kHighFirst)};
  in.flag(kRagged) ? multiply_packed_groups(product, in[2].size(1) * in[2].size(2),
                                            in[in.count() - 1].integers())
                   : vector_kernels().multiply_packed(product);
}

void sort(const Call& in) {
  sort_positions(in[0].as<uint64_t>(), in[0].size(0), in[0].size(1), in.result().as<int32_t>());
}

void scan(const Call& in) {
  scan_middle_axis(static_cast<ir::Op>(in.setting(1)), in.dtype(0), in[0].shape(), in[0].data,
                   in.result().data);
}

void reduce(const Call& in) {
  const Buffer x = in[0];
  vector_kernels().reduce({x.data, in.result().data, x.size(0), x.size(1), x.size(2), in.dtype(0),
                           static_cast<ir::Op>(in.setting(1))});
}

void update_in_place(const Call& in) {
  const Buffer whole = in.result(), part = in[1];
  const int64_t element =
      whole.dtype == XLA_FFI_DataType_BF16 || whole.dtype == XLA_FFI_DataType_F16 ? 2 : 1;
  const ir::Dims shape = part.shape(), strides = ir::row_major_strides(whole.shape());
  int64_t start = 0;
  for (int64_t axis = 0; axis < part.rank; ++axis) {
    start += std::clamp<int64_t>(*in[2 + axis].as<int32_t>(), 0, whole.size(axis) - shape[axis]) *
             strides[axis];
  }
  const int64_t bytes = shape.back() * element;
  ir::for_each_row(shape, strides, [&](int64_t row, int64_t offset) {
    std::memcpy(whole.as<std::byte>() + (start + offset) * element,
                part.as<std::byte>() + row * bytes, bytes);
  });
}

void scatter_in_place(const Call& in) {
  const std::span rows(in[2].as<const int64_t>(), ir::product(in[2].shape()));
  const int64_t bytes = ir::product(in[1].shape()) / std::ssize(rows) * in.setting(0);
  for (const std::byte* source = in[1].as<std::byte>(); const int64_t row : rows) {
    if (row >= 0) std::memcpy(in.result().as<std::byte>() + row * bytes, source, bytes);
    source += bytes;
  }
}

// XLA gives a handler no state of its own.
Carrier carry = nullptr;
Lapack solve = nullptr;

void call_lapack(const Call& in) {
  std::vector<Operand> operands;
  operands.reserve(in.count());
  for (int64_t i = 0; i < in.count(); ++i) operands.push_back({in[i].data, in[i].shape()});
  solve({static_cast<ir::attr::Linalg::Kind>(in.setting(1)), in.flag(2), in.flag(3), in.flag(4),
         in.flag(5), in.flag(6), in.flag(7)},
        in.dtype(0), operands, {in.result().data, in.result().shape()});
}

void carry_collective(const Call& in) {
  const auto dtype = in.dtype(0);
  const auto bytes = [&](const Buffer& buffer) {
    return std::span(buffer.as<std::byte>(), ir::product(buffer.shape()) * width(dtype));
  };
  const ir::Collective collective{static_cast<ir::Collective::Kind>(in.setting(1)),
                                  static_cast<ir::Op>(in.setting(2)), in.setting(3)};
  carry(collective, dtype, bytes(in[0]), bytes(in.result()));
}

// XLA probes a handler for its version before it calls it in earnest.
bool answer_probe(const XLA_FFI_CallFrame& frame) {
  if (frame.extension_start == nullptr || frame.extension_start->type != XLA_FFI_Extension_Metadata)
    return false;
  XLA_FFI_Metadata& metadata =
      *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
  // The CPU plugin silently drops a handler with the header's own, newer, minor version.
  metadata.api_version = {.struct_size = XLA_FFI_Api_Version_STRUCT_SIZE,
                          .major_version = XLA_FFI_API_MAJOR,
                          .minor_version = 1};
  metadata.traits = 0;
  return true;
}

template <void (*kKernel)(const Call&)>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) noexcept {
  try {
    if (!answer_probe(*frame)) kKernel(Call{*frame});
    return nullptr;
  } catch (const std::exception& error) {
    const bool exhausted = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    XLA_FFI_Error_Create_Args args{
        .struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
        .message = error.what(),
        .errc = exhausted ? XLA_FFI_Error_Code_RESOURCE_EXHAUSTED : XLA_FFI_Error_Code_ABORTED};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}

template <void (*kKernel)(const Call&)>
std::pair<std::string_view, void*> entry(platform::CpuKernel kernel) {
  return {platform::kCpuKernelNames.at(static_cast<size_t>(kernel)),
          reinterpret_cast<void*>(handle<kKernel>)};
}

}  // namespace

std::map<std::string_view, void*> handlers(Carrier carrier, Lapack lapack) {
  solve = lapack;
  carry = carrier;
  using enum platform::CpuKernel;
  return {entry<matmul>(Matmul),
          entry<ragged_matmul>(RaggedMatmul),
          entry<convolve>(Convolve),
          entry<attend>(Attend),
          entry<attend_backward>(AttendBackward),
          entry<attend_to_pages>(AttendToPages),
          entry<packed_matmul>(PackedMatmul),
          entry<sort>(Sort),
          entry<scan>(Scan),
          entry<reduce>(Reduce),
          entry<call_lapack>(platform::CpuKernel::Lapack),
          entry<scatter_in_place>(ScatterInPlace),
          entry<update_in_place>(UpdateInPlace),
          entry<carry_collective>(Collective)};
}

}  // namespace tpu::cpu_kernels
