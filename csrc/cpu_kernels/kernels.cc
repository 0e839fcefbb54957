#include "cpu_kernels/kernels.h"

#include <xla/ffi/api/c_api.h>

#include <exception>

#include "cpu_kernels/matmul.h"
#include "target/target.h"

namespace tpu::cpu_kernels {
namespace {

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

template <bool kTransposed>
XLA_FFI_Error* multiply_rows(XLA_FFI_CallFrame* frame) noexcept {
  if (answer_probe(*frame)) return nullptr;
  const auto& rows = *static_cast<XLA_FFI_Buffer*>(frame->args.args[0]);
  const auto& matrix = *static_cast<XLA_FFI_Buffer*>(frame->args.args[1]);
  const auto& result = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[0]);
  try {
    multiply({.rows = static_cast<const float*>(rows.data),
              .matrix = matrix.data,
              .result = static_cast<float*>(result.data),
              .row_count = rows.dims[0],
              .depth = rows.dims[1],
              .columns = result.dims[1],
              .bfloat16 = matrix.dtype == XLA_FFI_DataType_BF16,
              .transposed = kTransposed});
  } catch (const std::exception& error) {
    XLA_FFI_Error_Create_Args args{.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
                                   .message = error.what(),
                                   .errc = XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
  return nullptr;
}

std::string_view name_of(target::CpuKernel kernel) {
  return target::kCpuKernelNames.at(static_cast<size_t>(kernel));
}

}  // namespace

std::map<std::string_view, void*> handlers() {
  return {
      {name_of(target::CpuKernel::RowsTimesMatrix), reinterpret_cast<void*>(multiply_rows<false>)},
      {name_of(target::CpuKernel::RowsTimesTransposed),
       reinterpret_cast<void*>(multiply_rows<true>)}};
}

}  // namespace tpu::cpu_kernels
