#include "cpu_kernels/kernels.h"

#include <xla/ffi/api/c_api.h>

#include <cstring>
#include <exception>

#include "cpu_kernels/attention.h"
#include "cpu_kernels/matmul.h"
#include "cpu_kernels/ragged.h"
#include "runtime/group.h"
#include "target/cpu.h"

namespace tpu::cpu_kernels {
namespace {

struct Buffers {
  const XLA_FFI_CallFrame& frame;

  const XLA_FFI_Buffer& operator[](int64_t i) const {
    return *static_cast<XLA_FFI_Buffer*>(frame.args.args[i]);
  }
  const XLA_FFI_Buffer& result() const { return *static_cast<XLA_FFI_Buffer*>(frame.rets.rets[0]); }
  template <class T>
  const T* data(int64_t i) const {
    return static_cast<const T*>((*this)[i].data);
  }
};

template <bool kTransposed>
void multiply_rows(const Buffers& in) {
  multiply({.rows = in.data<float>(0),
            .matrix = in[1].data,
            .result = static_cast<float*>(in.result().data),
            .row_count = in[0].dims[0],
            .depth = in[0].dims[1],
            .columns = in.result().dims[1],
            .bfloat16 = in[1].dtype == XLA_FFI_DataType_BF16,
            .transposed = kTransposed});
}

void attend_queries(const Buffers& in) {
  const int64_t* query = in[0].dims;
  const int64_t* value = in[2].dims;
  const int64_t* bias = in[3].dims;
  attend({.query = in.data<float>(0),
          .key = in[1].data,
          .value = in[2].data,
          .bias = in.data<float>(3),
          .result = static_cast<float*>(in.result().data),
          .bias_shape = {bias[0], bias[1], bias[2], bias[3]},
          .batch = query[0],
          .heads = query[1],
          .key_heads = value[1],
          .length = query[2],
          .key_capacity = value[2],
          .key_count = std::clamp<int64_t>(*in.data<int32_t>(5), 1, value[2]),
          .depth = query[3],
          .value_depth = value[3],
          .scale = *in.data<float>(4),
          .causal = *in.data<int32_t>(6) != 0,
          .bfloat16 = in[1].dtype == XLA_FFI_DataType_BF16});
}

void update_in_place(const Buffers& in) {
  const XLA_FFI_Buffer& whole = in.result();
  const XLA_FFI_Buffer& part = in[1];
  const int64_t element =
      whole.dtype == XLA_FFI_DataType_BF16 || whole.dtype == XLA_FFI_DataType_F16 ? 2 : 1;
  const ir::Dims shape(part.dims, part.dims + part.rank);
  const ir::Dims strides = ir::row_major_strides({whole.dims, whole.dims + whole.rank});
  int64_t start = 0;
  for (int64_t axis = 0; axis < part.rank; ++axis) {
    start += std::clamp<int64_t>(*in.data<int32_t>(2 + axis), 0, whole.dims[axis] - shape[axis]) *
             strides[axis];
  }
  const int64_t bytes = shape.back() * element;
  ir::for_each_row(shape, strides, [&](int64_t row, int64_t offset) {
    std::memcpy(static_cast<std::byte*>(whole.data) + (start + offset) * element,
                in.data<std::byte>(1) + row * bytes, bytes);
  });
}

void multiply_groups(const Buffers& in) {
  const bool by_rows = in[1].rank == 3;
  multiply_ragged({.a = in[0].data,
                   .b = in[1].data,
                   .result = in.result().data,
                   .sizes = {in.data<int32_t>(2), static_cast<size_t>(in[2].dims[0])},
                   .rows = in[0].dims[0],
                   .depth = in[0].dims[1],
                   .columns = in.result().dims[by_rows ? 1 : 2],
                   .by_rows = by_rows,
                   .transposed = *in.data<int32_t>(3) != 0,
                   .bfloat16 = in[0].dtype == XLA_FFI_DataType_BF16});
}

void carry_collective(const Buffers& in) {
  const auto dtype = static_cast<ir::DType>(*in.data<int64_t>(1));
  const auto bytes = [&](const XLA_FFI_Buffer& buffer) {
    return std::span(static_cast<std::byte*>(buffer.data),
                     ir::product({buffer.dims, buffer.dims + buffer.rank}) * width(dtype));
  };
  const ir::Collective collective{static_cast<ir::Collective::Kind>(*in.data<int64_t>(2)),
                                  static_cast<ir::Op>(*in.data<int64_t>(3))};
  runtime::Group::find(*in.data<int64_t>(4))
      ->carry(collective, dtype, bytes(in[0]), bytes(in.result()));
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

template <void (*kKernel)(const Buffers&)>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) noexcept {
  try {
    if (!answer_probe(*frame)) kKernel(Buffers{*frame});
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

template <void (*kKernel)(const Buffers&)>
std::pair<std::string_view, void*> entry(target::CpuKernel kernel) {
  return {target::kCpuKernelNames.at(static_cast<size_t>(kernel)),
          reinterpret_cast<void*>(handle<kKernel>)};
}

}  // namespace

std::map<std::string_view, void*> handlers() {
  using enum target::CpuKernel;
  return {entry<multiply_rows<false>>(RowsTimesMatrix),
          entry<multiply_rows<true>>(RowsTimesTransposed),
          entry<attend_queries>(Attend),
          entry<update_in_place>(UpdateInPlace),
          entry<multiply_groups>(RaggedMatmul),
          entry<carry_collective>(Collective)};
}

}  // namespace tpu::cpu_kernels
