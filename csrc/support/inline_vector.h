#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>

namespace tpu {

// A vector that keeps up to N items without allocating. The core cannot use c10::SmallVector,
// since it is built once for every version of torch.
template <class T, uint32_t N>
class InlineVector {
 public:
  using value_type = T;

  InlineVector() {}  // NOLINT(modernize-use-equals-default): that would zero the storage.
  InlineVector(std::initializer_list<T> items) : InlineVector(items.begin(), items.end()) {}
  InlineVector(size_t count, const T& item) {
    while (size_ < count) push_back(item);
  }
  template <std::input_iterator It>
  InlineVector(It first, It last) {
    for (; first != last; ++first) push_back(*first);
  }
  InlineVector(const InlineVector& other) : InlineVector(other.begin(), other.end()) {}
  InlineVector(InlineVector&& other) noexcept { take(other); }
  ~InlineVector() { reset(); }

  InlineVector& operator=(const InlineVector& other) {
    if (this != &other) *this = InlineVector(other);
    return *this;
  }
  InlineVector& operator=(InlineVector&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }

  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](int64_t i) { return data_[i]; }
  const T& operator[](int64_t i) const { return data_[i]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }
  bool contains(const T& item) const { return std::find(begin(), end(), item) != end(); }

  void push_back(T item) {
    if (size_ == capacity_) grow();
    std::construct_at(data_ + size_++, std::move(item));
  }
  void pop_back() { std::destroy_at(data_ + --size_); }
  void insert(int64_t position, T item) {
    push_back(std::move(item));
    std::rotate(begin() + position, end() - 1, end());
  }
  void append(const InlineVector& other) {
    for (const T& item : other) push_back(item);
  }
  InlineVector slice(int64_t first, int64_t last) const {
    return InlineVector(begin() + first, begin() + last);
  }

  friend bool operator==(const InlineVector& a, const InlineVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  T* inline_data() { return reinterpret_cast<T*>(storage_); }

  [[gnu::noinline]] void grow() {
    T* larger = std::allocator<T>().allocate(size_t{2} * capacity_);
    std::uninitialized_move(begin(), end(), larger);
    const uint32_t size = size_;
    const uint32_t capacity = 2 * capacity_;
    reset();
    data_ = larger;
    size_ = size;
    capacity_ = capacity;
  }

  void reset() {
    std::destroy(begin(), end());
    if (capacity_ > N) std::allocator<T>().deallocate(data_, capacity_);
    data_ = inline_data();
    size_ = 0;
    capacity_ = N;
  }

  void take(InlineVector& other) {
    if (other.capacity_ > N) {
      data_ = std::exchange(other.data_, other.inline_data());
      size_ = std::exchange(other.size_, 0);
      capacity_ = std::exchange(other.capacity_, N);
    } else {
      std::uninitialized_move(other.begin(), other.end(), data_);
      size_ = other.size_;
      other.reset();
    }
  }

  T* data_ = inline_data();
  uint32_t size_ = 0;
  uint32_t capacity_ = N;
  alignas(T) std::byte storage_[N * sizeof(T)];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace tpu
