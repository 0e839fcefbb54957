// Errors in the data, which only the running program can find.
#pragma once

#include "ir/node.h"

namespace tpu::ir {

// While one lives, it takes the Check nodes that its thread builds.
class CheckSink {
 public:
  CheckSink(const CheckSink&) = delete;
  CheckSink& operator=(const CheckSink&) = delete;

  static CheckSink& current();
  virtual void add(Value check) = 0;

 protected:
  CheckSink();
  virtual ~CheckSink();

 private:
  CheckSink* previous_;
};

// Just keeps them.
class CheckList final : public CheckSink {
 public:
  void add(Value check) override { checks.push_back(std::move(check)); }

  Values checks;
};

// The op that is being recorded fails if any of `violated` is true. Its program goes on, so the op
// must be harmless all the same. No value uses the node, whose operand is a flag of rank 0.
void check(const Value& violated, attr::Check what);

// Is `updated`, or `old` if `failed` is true. Where an update touches only a part of `old`, so does
// this, and it can still be done in place.
Value unless(const Value& failed, const Value& updated, const Value& old);

}  // namespace tpu::ir
