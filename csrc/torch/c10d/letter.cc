#include "torch/c10d/letter.h"

namespace tpu::distributed {
namespace {

struct alignas(16) Head {
  int64_t bytes;
  bool is_by_device;
};

at::Tensor with_head(size_t bytes) {
  return at::empty({static_cast<int64_t>(sizeof(Head) + bytes)}, c10::kByte);
}

Head& head_of(const at::Tensor& bytes) { return *static_cast<Head*>(bytes.data_ptr()); }

at::Tensor body_of(const at::Tensor& bytes, const at::Tensor& like) {
  return at::from_blob(&head_of(bytes) + 1, like.sizes(), like.scalar_type());
}

}  // namespace

Letter Letter::send(c10d::Backend& gloo, const Message& message, bool is_by_device) {
  const at::Tensor& tensor = message.tensor;
  Letter letter;
  letter.bytes_ = with_head(is_by_device ? 0 : tensor.nbytes());
  head_of(letter.bytes_) = {static_cast<int64_t>(tensor.nbytes()), is_by_device};
  if (!is_by_device) body_of(letter.bytes_, tensor).copy_(tensor.detach());
  std::vector<at::Tensor> parts{letter.bytes_};
  letter.work_ = gloo.send(parts, message.target, message.tag);
  return letter;
}

Letter Letter::expect(c10d::Backend& gloo, const Message& message) {
  Letter letter;
  letter.bytes_ = with_head(message.tensor.nbytes());
  std::vector<at::Tensor> parts{letter.bytes_};
  letter.work_ = message.source == Message::kAnyone ? gloo.recvAnysource(parts, message.tag)
                                                    : gloo.recv(parts, message.source, message.tag);
  return letter;
}

bool Letter::copy_to(const at::Tensor& tensor) const {
  const Head head = head_of(bytes_);
  if (head.is_by_device) {
    TORCH_CHECK_VALUE(std::cmp_equal(head.bytes, tensor.nbytes()), "tpu_dist:recv expected ",
                      tensor.nbytes(), " bytes, but rank ", sender(), " sends ", head.bytes);
    return false;
  }
  const c10::InferenceMode as_the_tensor(tensor.is_inference());
  tensor.tensor_data().copy_(body_of(bytes_, tensor));
  return true;
}

}  // namespace tpu::distributed
