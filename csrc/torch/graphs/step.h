// One turn of a loop whose sizes grow, such as a step of decoding with its cache.
//
// A step is captured, and then at once recorded for real. Two steps in a row that have one
// structure give the *slope* of each of their numbers: sizes, offsets, whole scalars, and the
// layouts of inputs and outputs. Later steps can then be recorded with no Python, by going on along
// those slopes. Whether the Python would have gone on so too is for the caller to know.
#pragma once

#include "runtime/fragment.h"
#include "torch/tensor/layout.h"
#include "torch/tensor/tape.h"

namespace tpu::device {

class Step {
 public:
  using Tensors = std::vector<at::Tensor>;

  // These end the thread's tape. After this one, the tensors that were made have their values, but
  // none that existed before has been written.
  static void abandon();
  // Whether this tensor of a capture was filled with ones, so that it need not be read to know
  // that.
  static bool is_all_ones(const at::Tensor& tensor);
  // Any storage that it used and that is not among the `inputs`, such as a weight's, is the same in
  // every step. `state` has more numbers that move along.
  Step(const Tensors& inputs, const Tensors& outputs, const ir::Numbers& state)
      : Step(inputs, outputs, state, {}) {}

  // Why it cannot be replayed; or empty.
  const std::string& obstacle() const { return obstacle_; }
  // Takes its slopes from the step before it. False if they differ in more than their numbers.
  bool learn(const Step& before);
  // How many steps `other` comes after this one, if it lies on these slopes.
  std::optional<int64_t> distance_to(const Step& other) const;
  // Records the step that comes `distance` after this one. Gives nothing, and has then done
  // nothing, if the inputs or the sizes are not what that one needs.
  std::optional<Tensors> replay(const Tensors& inputs, int64_t distance) const;

 private:
  using Storages = std::vector<c10::Storage>;

  Step(Tape::Contents contents, Storages& storages);
  Step(const Tensors& inputs, const Tensors& outputs, const ir::Numbers& state, Storages storages);

  // Gives false if it could not. The first storages are those of the fragment's arguments.
  bool record(const Storages& storages, std::span<const int64_t> numbers, bool writes_old) const;

  c10::DeviceIndex device_;
  std::optional<runtime::Fragment> fragment_;
  // Storages are numbered: the old ones that it used, those that it made, and those that only pass
  // through it. This has the ones that are the same in every step.
  std::vector<std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>>> fixed_;
  size_t old_count_ = 0;
  // The storage of each of the fragment's results.
  std::vector<size_t> written_;
  // Of each input and then of each output.
  struct Described {
    size_t storage;
    Layout layout;
  };
  std::vector<Described> tensors_;
  size_t input_count_ = 0;

  Hash structure_;
  // The fragment's; the bytes, offset, sizes and strides of each of `tensors_`; and the state.
  ir::Numbers numbers_, slopes_;
  std::string obstacle_;
};

}  // namespace tpu::device
