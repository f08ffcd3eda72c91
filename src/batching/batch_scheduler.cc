#include "batching/batch_scheduler.h"

#include <algorithm>

namespace glm_offload {

void BatchScheduler::Add(const Request& request, absl::Time now) {
  by_id_[request.id] = line_.insert(line_.end(), {request, arrivals_++});
  waiting_rows_ += request.rows;
  waiting_rows_by_layer_[request.layer] += request.rows;
  if (IsShort(request) && request.rows < options_.layers[request.layer].preferred_batch_rows) {
    line_.back().walk = walks_.Arrive(request.caller, request.layer, request.rows, now);
  } else {
    walks_.Interrupt(request.caller, request.layer);
  }
}

void BatchScheduler::Remove(RequestId id) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return;
  if (found->second->walk != nullptr) {
    walks_.Drop(found->second->walk);
    delayed_until_ = absl::UnixEpoch();  // Others may have been waiting for it.
  }
  Erase(found->second);
}

bool BatchScheduler::HasWorkAndRoom() const {
  if (line_.empty() || std::ssize(in_flight_) >= options_.max_batches_in_flight) return false;
  return in_flight_.empty() || waiting_rows_ >= options_.min_rows_to_pipeline;
}

std::vector<RequestId> BatchScheduler::RemoveExpired(absl::Time now) {
  std::vector<RequestId> expired;
  for (const Waiting& request : line_) {
    if (request.deadline <= now) expired.push_back(request.id);
  }
  for (const RequestId id : expired) Remove(id);
  return expired;
}

std::optional<BatchScheduler::Plan> BatchScheduler::StartBatch(absl::Time now) {
  if (!HasWorkAndRoom()) return std::nullopt;
  const auto front = MarkHeld(now);
  if (front == line_.end()) return std::nullopt;
  NoteFront(*front, now);
  const std::optional<Line::iterator> short_request = ChooseShortRequest(now);
  const Line::iterator first = short_request.value_or(front);
  if (now < front_wait_->yields_until) {
    // Otherwise this batch would start in each pause of a caller that is decoding.
    const absl::Time due = walks_.SmallerWalkDue(first->rows, front_wait_->yields_until);
    if (due > now) {
      delayed_until_ = std::min(delayed_until_, due);
      return std::nullopt;
    }
  }
  if (CameLater(*first)) ++front_wait_->overtaking_batches;
  if (!short_request) front_wait_.reset();
  in_flight_.push_back({.large = first->rows > kCompanionRows});
  Plan plan = short_request ? PlanShortRequests(first) : PlanTurnOf(front);
  for (const Waiting& request : line_) {
    if (request.held && short_request) Walks::ChargeHold(*request.walk);
  }
  return plan;
}

void BatchScheduler::FinishBatch(absl::Time now, absl::Duration batch_time) {
  const InFlight& batch = in_flight_.front();
  if (batch.large) {
    large_batch_time_ = batch_time;
    large_batch_rows_ = batch.rows;
  }
  walks_.FinishBatch(batch.walks, now, batch_time);
  in_flight_.pop_front();
}

bool BatchScheduler::IsShort(const Request& request) const {
  const int64_t limit = options_.layers[request.layer].max_batch_rows / kShortRequestsPerBatch;
  return request.rows <= std::max<int64_t>(limit, 1);
}

BatchScheduler::Line::iterator BatchScheduler::MarkHeld(absl::Time now) {
  delayed_until_ = absl::InfiniteFuture();
  for (Waiting& request : line_) {
    const bool has_company = waiting_rows_by_layer_[request.layer] >=
                             options_.layers[request.layer].preferred_batch_rows;
    const std::optional<absl::Time> until = has_company || request.walk == nullptr
                                                ? std::nullopt
                                                : walks_.HeldUntil(*request.walk, now);
    request.held = until.has_value();
    if (until) delayed_until_ = std::min(delayed_until_, *until);
  }
  return std::ranges::find(line_, false, &Waiting::held);
}

void BatchScheduler::NoteFront(const Waiting& front, absl::Time now) {
  if (front_wait_ && front_wait_->request == front.id) return;
  const int64_t rows = front.rows > kCompanionRows ? std::min(front.rows, large_batch_rows_) : 0;
  front_wait_ = {.request = front.id,
                 .first_later_arrival = arrivals_,
                 .yields_until = now + large_batch_time_ * rows / large_batch_rows_};
}

std::optional<BatchScheduler::Line::iterator> BatchScheduler::ChooseShortRequest(absl::Time now) {
  const bool may_overtake =
      front_wait_->overtaking_batches < kMaxOvertakingBatches || now < front_wait_->yields_until;
  std::optional<Line::iterator> shortest;
  for (auto request = line_.begin(); request != line_.end(); ++request) {
    if (request->held || !IsShort(*request) || (!may_overtake && CameLater(*request))) continue;
    if (!shortest || request->rows < (*shortest)->rows) shortest = request;
  }
  return shortest;
}

bool BatchScheduler::CameLater(const Waiting& request) const {
  return request.arrival >= front_wait_->first_later_arrival;
}

BatchScheduler::Plan BatchScheduler::PlanShortRequests(Line::iterator first) {
  Plan plan{.layer = first->layer};
  std::vector<Line::iterator> companions;
  for (auto request = line_.begin(); request != line_.end(); ++request) {
    if (request != first && request->layer == plan.layer && IsShort(*request) &&
        (request->rows <= first->rows || AreCompanions(request->rows, first->rows))) {
      companions.push_back(request);
    }
  }
  std::ranges::stable_sort(companions, {}, [](Line::iterator request) { return request->rows; });
  int64_t room = options_.layers[plan.layer].max_batch_rows;
  Take(first, room, plan);
  for (const Line::iterator request : companions) {
    if (request->rows <= room) Take(request, room, plan);
  }
  return plan;
}

BatchScheduler::Plan BatchScheduler::PlanTurnOf(Line::iterator front) {
  Plan plan{.layer = front->layer};
  int64_t room = options_.layers[plan.layer].max_batch_rows;
  for (auto next = front; next != line_.end() && room > 0;) {
    const auto request = next++;
    if (request->layer == plan.layer) Take(request, room, plan);
  }
  return plan;
}

void BatchScheduler::Take(Line::iterator request, int64_t& room, Plan& plan) {
  const int64_t rows = std::min(room, request->rows);
  plan.slices.push_back({request->id, request->next_row, rows});
  room -= rows;
  in_flight_.back().rows += rows;
  if (rows == request->rows) {
    if (request->walk != nullptr)
      Walks::Start(*in_flight_.back().walks.emplace_back(request->walk));
    Erase(request);
    return;
  }
  waiting_rows_ -= rows;
  waiting_rows_by_layer_[request->layer] -= rows;
  request->rows -= rows;
  request->next_row += rows;
  line_.splice(line_.end(), line_, request);
}

BatchScheduler::Line::iterator BatchScheduler::Erase(Line::iterator request) {
  waiting_rows_ -= request->rows;
  waiting_rows_by_layer_[request->layer] -= request->rows;
  by_id_.erase(request->id);
  return line_.erase(request);
}

}  // namespace glm_offload
