// A storage's address only tells it from the others. But PyTorch makes new storages from addresses,
// for a slice of a storage and for DLPack, and those must lead back to the memory that they share.
#pragma once

#include <c10/core/Storage.h>

namespace tpu::device {

// Lets `find_owner` find this storage for as long as it lives.
void publish_address(const c10::Storage& storage);

struct Owner {
  c10::Storage storage;
  size_t offset;
};
// The published storage that has all the bytes of `borrower`, if there is one.
std::optional<Owner> find_owner(const c10::Storage& borrower);

}  // namespace tpu::device
