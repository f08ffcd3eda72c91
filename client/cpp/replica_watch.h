// Decides whether calls may bypass gRPC's balancer.
//
// An open stream or shared memory is faster than a call of its own, but stays with one replica. So
// it is used only while the balancer keeps choosing the same one, and a call a second still asks.
#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace glm_offload {

class ReplicaWatch {
 public:
  bool MayBypass(absl::Time now) {
    if (answers_ < needed_.answers || now < first_answer_ + needed_.time) return false;
    if (now < next_check_) return true;
    next_check_ = now + kCheckPeriod;
    return false;
  }

  // False if another replica gave the answer before.
  bool RecordAnswer(uint64_t replica, absl::Time now) {
    const bool same = answers_ == 0 || replica == replica_;
    if (!same) {
      needed_ = kAfterSeveral;
      Forget();
    }
    if (answers_++ == 0) {
      replica_ = replica;
      first_answer_ = now;
      next_check_ = now + needed_.time + kCheckPeriod;
    }
    return same;
  }

  // The replica is gone or going.
  void Forget() { answers_ = 0; }

 private:
  struct Evidence {
    int64_t answers;
    absl::Duration time;
  };
  // Long enough for the other replicas to connect.
  static constexpr Evidence kAtFirst = {8, absl::Milliseconds(100)};
  // Concurrent calls can meet the same replica several times by chance.
  static constexpr Evidence kAfterSeveral = {64, absl::Seconds(5)};
  static constexpr absl::Duration kCheckPeriod = absl::Seconds(1);

  Evidence needed_ = kAtFirst;
  uint64_t replica_ = 0;
  int64_t answers_ = 0;
  absl::Time first_answer_;
  absl::Time next_check_;
};

}  // namespace glm_offload
