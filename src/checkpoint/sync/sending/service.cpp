#include "checkpoint/sync/sending/service.h"

#include "distributed/transport/nccl/nccl.h"

namespace restride::checkpoint::weight_sync {

void Service::answer(const Message& request, Offer& offer) {
  const Holdings& holdings = *offer.holdings;
  if (request.is("pull")) {
    send_chunks(request, offer);
  } else if (request.is("settle")) {
    offer.settle();
    talk_.say("settled");
  } else if (request.is("where")) {
    talk_.say("places", holdings.describe(talk_.is_local));
  } else if (request.is("map") && talk_.is_local) {
    export_runs(request, holdings);
  } else if (request.is("carrier") && !carrier_) {
    carrier_ = grant_carrier(talk_, venue_, request, holdings.parts.tensors, streams_);
  } else if (request.is("route") && carrier_) {
    plan_chunks(request, holdings);
  } else {
    request.refuse(member(request.body, "is"));
  }
}

void Service::export_runs(const Message& request, const Holdings& holdings) {
  for (const Json& number : request.list("runs")) {
    const Holdings::Run& run = holdings.runs[request.to_count(number, std::ssize(holdings.runs))];
    for (const runtime::Allocation& allocation : run.allocations) {
      runtime::MemoryHandle handle;
      const std::string failure = distributed::device_failure_of([&] {
        handle = interprocess_of(run.device)->export_memory(run.device.index, allocation);
      });
      talk_.say("handle", {{"bytes", bytes_json(handle.bytes)}, {"failure", failure}}, handle.file);
    }
  }
}

void Service::plan_chunks(const Message& request, const Holdings& holdings) {
  const std::span<const Tensor> parts = holdings.parts.tensors;
  std::vector<std::pair<Read, DType>> reads;
  int64_t total_bytes = 0;
  for (const Tensor& part : parts) total_bytes += part.nbytes();
  chunks_.clear();
  generation_ = holdings.generation;
  for (const Json& chunk : request.list("chunks")) {
    reads.clear();
    std::vector<int64_t> offsets = {0};
    for (const Json& described : request.to_list(chunk)) {
      const auto& [read, dtype] = reads.emplace_back(parse_read(request, described, parts));
      offsets.push_back(offsets.back() + room_for(read.result_shape(), dtype));
      if (offsets.back() > carrier_->slot_bytes() ||
          parts[read.part].device() != parts[reads[0].first.part].device()) {
        request.refuse(described);
      }
    }
    if (reads.empty()) request.refuse(chunk);
    const Tensor slot = carrier_->slot(std::ssize(chunks_), offsets.back());
    const Tensor packed =
        access_.on(parts[reads[0].first.part].device(), slot, *carrier_, streams_);
    MoveBatch batch;
    for (size_t i = 0; i < reads.size(); ++i) {
      const auto& [read, dtype] = reads[i];
      const Tensor& part = parts[read.part];
      batch.add(read.form, view_in(packed, offsets[i], read.result_shape(), dtype),
                with_layout(part, read.within(part.layout())));
    }
    // The slot is read again at once, so it should stay in the cache.
    chunks_.push_back(
        {slot, packed, std::move(batch).compile("send", plan::Context{total_bytes, 0})});
  }
}

void Service::send_chunks(const Message& request, Offer& offer) {
  if (!carrier_ || generation_ != offer.holdings->generation) request.refuse("pull");
  offer.settle();
  int64_t untaken = 0;
  // The receiver lowers it for the chunks that it has read itself.
  int64_t end = std::ssize(chunks_);
  const auto await_slots = [&](int64_t most_untaken) {
    for (; untaken > most_untaken; --untaken)
      end = std::min(end, talk_.expect("taken").count("end"));
  };
  for (int64_t number = 0; number < end; ++number) {
    const Chunk& chunk = chunks_[number];
    {
      const auto held = offer.hold();
      streams_.run(chunk.packing);
    }
    if (chunk.packed.device() != chunk.slot.device()) streams_.copy(chunk.slot, chunk.packed);
    talk_.say("packed");
    ++untaken;
    // A kernel of NCCL's that waited for a busy receiver could hold up those for the others.
    await_slots(carrier_->move ? 0 : carrier_->num_slots - 1);
    if (carrier_->move) carrier_->move(chunk.slot);
  }
  await_slots(0);
}

}  // namespace restride::checkpoint::weight_sync
