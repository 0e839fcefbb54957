#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/vector/weights.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

class ProductEnds final : public BlockEnds {
 public:
  ProductEnds(const Product& product, const Block& block)
      : b_(product.b.from(0, block.first_column)),
        result_(product.result + block.first_row * product.columns + block.first_column),
        stride_(product.columns),
        columns_(block.columns) {}

  void fill(const Panels& panels, int64_t first_k) const override {
    panels.fill(b_.from(first_k, 0));
  }
  void prepare(int64_t row, int64_t rows, int64_t column) const override {
    for (int64_t r = row; r < row + rows; ++r) prefetch_panel_row(result_ + r * stride_ + column);
  }
  void finish(int64_t row, const float* sums) const override {
    copy(sums, columns_, result_ + row * stride_);
  }

 private:
  Matrix b_;
  float* result_;
  int64_t stride_, columns_;
};

Product member(const Product& p, int64_t index) {
  return {.a = p.a.advanced(index * p.rows * p.depth),
          .b = p.b.advanced(index * p.depth * p.columns),
          .result = p.result + index * p.rows * p.columns,
          .rows = p.rows,
          .depth = p.depth,
          .columns = p.columns};
}

// Where both matrices run along their depth, two bfloat16 can be moved as one float.
bool pair_up(Product& p) {
  if (!can_multiply_pairs() || !p.a.bfloat16 || !p.b.bfloat16 || p.a.transposed ||
      !p.b.transposed || (p.depth | p.a.stride | p.b.stride) % 2 != 0) {
    return false;
  }
  p.depth /= 2;
  for (Matrix* matrix : {&p.a, &p.b}) {
    matrix->stride /= 2;
    matrix->bfloat16 = false;
  }
  return true;
}

}  // namespace

void multiply(const Product& product) {
  Product p = product;
  if (p.depth == 0) std::fill_n(p.result, p.batch * p.rows * p.columns, 0);
  if (p.batch * p.rows * p.depth * p.columns == 0) return;
  if (p.columns == 1 && (p.b.transposed || p.b.stride == 1)) {
    // A column is a row of the transposed product.
    p.a = {product.b.data, p.depth, product.b.bfloat16};
    p.b = {product.a.data, product.a.stride, product.a.bfloat16, !product.a.transposed};
    std::swap(p.rows, p.columns);
  }
  const bool pairs = pair_up(p);
  // With fewer rows, memory is the limit anyway. With more, copying `b` costs next to nothing.
  const int64_t fewest_rows = pairs || (kLanes == 8 && p.b.bfloat16) ? 24 : 12;
  const bool has_some_rows = p.rows > fewest_rows && p.rows <= kMostRows;
  if (has_some_rows && p.batch == 1 && !p.a.transposed && p.b.transposed && p.columns >= p.rows &&
      p.depth >= kDepthUnit) {
    const auto strips = [&](int64_t output, int64_t count, int64_t k, int64_t depth, float* room) {
      const Matrix weights = p.b.from(k, output);
      return Strip::of({weights.data, weights.stride, weights.bfloat16}, count, depth, room);
    };
    return multiply_by_weights(p, strips, pairs);
  }
  // Up to here, copying `b` into panels would cost more than they save.
  const int64_t few_rows = !p.b.transposed ? 4 : p.depth >= 8 * kLanes ? 32 : 6;
  if (p.rows <= few_rows && !p.a.transposed) {
    return parallel_for(p.batch,
                        [&](int64_t index) { multiply_few_rows(member(p, index), pairs); });
  }
  const auto multiply_part = [&](const Block& block) {
    const Product one = member(p, block.batch);
    multiply_block(block, one.a, p.depth, ProductEnds(one, block), pairs);
  };
  Block::for_each(p.batch, p.rows, p.depth, p.columns, multiply_part, !Strip::is_in_place(p.a));
}

extern const VectorKernels kTable{multiply,        convolve,        attend, attend_backward,
                                  attend_to_pages, multiply_packed, reduce};

}  // namespace tpu::cpu_kernels::TPU_ISA
