// The hosts' part of a message between two ranks.
//
// A device does one thing at a time, so a message that it sends holds up all its later work until
// the receiver gets there. Two ranks that each send and then receive would wait for ever. Only the
// messages of a batch are put in an order that is safe, so only those go between the devices.
//
// The receiver cannot know how its message was sent. Every message therefore has a letter, which
// Gloo carries. Its head says whether the bytes follow, or come by the device. A rank whose peer
// has died waits for the letter, which has a time limit, and not for its device, which has none.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace tpu::distributed {

struct Message {
  static constexpr int kAnyone = -1;

  at::Tensor tensor;
  int source, target, tag;
};

class Letter {
 public:
  // Neither waits for the other rank.
  static Letter send(c10d::Backend& gloo, const Message& message, bool is_by_device);
  static Letter expect(c10d::Backend& gloo, const Message& message);

  void wait(std::chrono::milliseconds timeout) const { work_->wait(timeout); }
  // For the receiver, once it has waited.
  int sender() const { return work_->sourceRank(); }
  // False if the bytes come by the device.
  bool copy_to(const at::Tensor& tensor) const;

 private:
  at::Tensor bytes_;
  c10::intrusive_ptr<c10d::Work> work_;
};

}  // namespace tpu::distributed
