#pragma once

#include "programs/selector.h"
#include "runtime/device.h"

namespace tpu::runtime {

// Launches the steps of a program in turn. It holds handles and no values, so it may outlive its
// cut and be run by the device's launcher.
class StepLaunches {
 public:
  // `words` are those of the program's last parameter. This uploads them.
  StepLaunches(Device& device, const programs::Selection& selection,
               const std::vector<uint32_t>& words);

  // Which inputs the first `steps` overwrite.
  std::vector<int32_t> overwritten_inputs(size_t steps) const;
  // Throws if a step cannot be launched. Those before it are then in `parts`, and the outputs that
  // they gave are filled in.
  void run();
  bool has_taken_turn() const { return has_taken_turn_; }

  std::vector<SharedBuffer> inputs, outputs;
  std::vector<bool> donatable;
  std::vector<Launch::Part> parts;

 private:
  bool donates(const blocks::Schedule::Argument& argument) const;
  pjrt::Buffer& buffer_of(int32_t source);
  std::shared_ptr<pjrt::Buffer> next_turn() const;
  void launch_step(size_t index);

  Device& device_;
  programs::ProgramPtr program_;
  int launch_id_;
  int32_t input_count_, first_temporary_;
  // The registers after the inputs and the outputs.
  std::vector<pjrt::Buffer> temporaries_;
  // The words of each step. Those that are equal, as the layers of a model have, share a buffer.
  std::vector<PJRT_Buffer*> words_;
  std::vector<pjrt::Buffer> word_buffers_;
  bool has_taken_turn_ = false, has_overwritten_inputs_ = false;
};

// Plugins make a launch wait while more than this many are in flight.
inline constexpr size_t kMostLaunchesInFlight = 31;

}  // namespace tpu::runtime
