#include "checkpoint/sync/receiving/pull.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/device/thread_pool.h"

namespace restride::checkpoint::weight_sync {
namespace {

int64_t room_for(const Task& task) { return round_up(task.bytes_in_transit(), kChunkAlignment); }

int64_t room_for(std::span<const Task> tasks) {
  int64_t size_bytes = 0;
  for (const Task& task : tasks) size_bytes += room_for(task);
  return size_bytes;
}

/// Tasks that go in one chunk: one alone, or the codes and the scales of a box, which the sender
/// then makes in one pass over it.
std::vector<std::vector<Task>> cut_into_bundles(std::span<const Task* const> tasks,
                                                int64_t most_task_bytes) {
  std::vector<std::vector<Task>> bundles;
  std::map<std::vector<int64_t>, size_t> unpaired;
  for (const Task* whole : tasks) {
    whole->split(most_task_bytes, [&](const Task& task) {
      if (const Read& read = task.read; read.form != Read::Form::kValues) {
        const Device to = task.to.device();
        std::vector<int64_t> box = {static_cast<int64_t>(to.type), to.index, read.part};
        for (const Dims* dims : {&read.start, &read.shape, &read.dims})
          box.insert(box.end(), dims->begin(), dims->end());
        if (const auto pair = unpaired.extract(box)) return bundles[pair.mapped()].push_back(task);
        unpaired.emplace(std::move(box), bundles.size());
      }
      bundles.push_back({task});
    });
  }
  return bundles;
}

/// A chunk is from one device, and for one.
std::vector<std::vector<Task>> cut_into_chunks(std::span<const Task* const> tasks,
                                               const Source& source, int64_t slot_bytes) {
  struct OpenChunk {
    size_t number;
    int64_t free_bytes;
  };
  std::vector<std::vector<Task>> chunks;
  std::map<std::tuple<DeviceType, int, DeviceType, int>, OpenChunk> open;
  // Quarters leave less of a slot empty than larger pieces would.
  for (std::vector<Task>& bundle : cut_into_bundles(tasks, slot_bytes / 4)) {
    const Device from = source.device_of(bundle[0].read.part);
    const Device to = bundle[0].to.device();
    OpenChunk& chunk = open[{from.type, from.index, to.type, to.index}];
    const int64_t size_bytes = room_for(bundle);
    if (size_bytes > chunk.free_bytes) {
      chunk = {chunks.size(), slot_bytes};
      chunks.emplace_back();
    }
    chunk.free_bytes -= size_bytes;
    std::ranges::move(bundle, std::back_inserter(chunks[chunk.number]));
  }
  return chunks;
}

}  // namespace

Pull::Pull(std::span<const Wave> waves, const SenderCatalog& sender, std::span<Source> sources,
           const Venue& venue, OwnStreams& streams)
    : waves_(waves),
      sources_(sources),
      streams_(streams),
      bound_(waves.size()),
      is_mapped_(sources.size()),
      is_carried_(sources.size()) {
  std::vector<std::vector<const Task*>> by_source(sources.size());
  for (const Wave& wave : waves) {
    for (const Task& task : wave.tasks) {
      by_source[task.rank].push_back(&task);
      total_bytes_ += task.to.nbytes();
    }
  }
  for (size_t rank = 0; rank < sources.size(); ++rank) sources[rank].map_parts(by_source[rank]);
  std::vector carried(sources.size(), Carried(waves.size()));
  for (size_t number = 0; number < waves.size(); ++number) {
    BoundWave& bound = bound_[number];
    MoveBatch moves;
    for (const Task& task : waves[number].tasks) {
      const Source& source = sources[task.rank];
      const Dims& shape = sender.shapes[task.rank].at(task.read.part);
      if (const std::optional<Tensor> values = source.mapped(task, shape)) {
        moves.add(task.read.form, task.to, *values);
        if (!is_mapped_[task.rank])
          transports_.insert(source.own_offer ? "this process's memory" : "CUDA IPC");
        is_mapped_[task.rank] = true;
      } else if (source.readable(task, shape)) {
        task.split(kMostReadBytes, [&](const Task& piece) {
          bound.copies.push_back({&source, piece.to, source.readable(piece, shape).value()});
        });
      } else {
        carried[task.rank][number].push_back(&task);
        is_carried_[task.rank] = true;
      }
    }
    bound.moves = std::move(moves).compile("receive");
    bound.chunks.resize(sources.size());
    if (!bound.copies.empty()) transports_.insert("single copy");
  }
  for (size_t rank = 0; rank < sources.size(); ++rank) {
    if (is_carried_[rank]) route(rank, carried[rank], venue);
  }
}

void Pull::route(size_t rank, const Carried& carried, const Venue& venue) {
  Source& source = sources_[rank];
  if (!source.carrier) {
    CarrierWish wish;
    for (const std::vector<const Task*>& tasks : carried) {
      for (const Task* task : tasks) {
        wish.total_bytes += task->bytes_in_transit();
        if (wish.to == Device()) wish.to = task->to.device();
        if (wish.from == Device()) wish.from = source.device_of(task->read.part);
      }
    }
    source.carrier = open_carrier(*source.talk, venue, wish, streams_);
  }
  const Carrier& carrier = *source.carrier;
  transports_.insert(carrier.name);
  Json described = Json::array();
  for (size_t number = 0; number < carried.size(); ++number) {
    for (const std::vector<Task>& tasks :
         cut_into_chunks(carried[number], source, carrier.slot_bytes())) {
      const Tensor slot = carrier.slot(std::ssize(described), room_for(tasks));
      const Tensor packed = source.access.on(tasks[0].to.device(), slot, carrier, streams_);
      Json& reads = described.emplace_back(Json::array());
      MoveBatch moves;
      for (int64_t offset = 0; const Task& task : tasks) {
        reads.push_back(describe_read(task.read, task.dtype_in_transit()));
        moves.add(Read::Form::kValues, task.to,
                  view_in(packed, offset, task.to.shape(), task.dtype_in_transit()));
        offset += room_for(task);
      }
      bound_[number].chunks[rank].push_back(
          {slot, packed,
           std::move(moves).compile("receive", plan::Context{total_bytes_, total_bytes_})});
    }
  }
  source.talk->say("route", {{"chunks", std::move(described)}});
}

void Pull::take_chunk(Source& source, const Chunk& chunk) {
  const auto& move = source.carrier->move;
  source.talk->expect("packed");
  if (move) {
    source.talk->say("taken");
    move(chunk.slot);
  }
  if (chunk.packed.device() != chunk.slot.device()) streams_.copy(chunk.packed, chunk.slot);
  streams_.run(chunk.unpacking);
  if (!move) source.talk->say("taken");
}

void Pull::run(size_t first_source, FunctionRef<void()> before_writing) {
  for (size_t rank = 0; rank < sources_.size(); ++rank) {
    if (is_mapped_[rank]) sources_[rank].settle();
    if (is_carried_[rank]) sources_[rank].talk->say("pull");
  }
  before_writing();
  for (size_t number = 0; number < bound_.size(); ++number) {
    const BoundWave& wave = bound_[number];
    {
      std::vector<std::shared_lock<std::shared_mutex>> held;
      for (const Source& source : sources_) {
        if (source.own_offer) held.push_back(source.own_offer->hold());
      }
      held.empty() ? streams_.enqueue(wave.moves) : streams_.run(wave.moves);
    }
    runtime::parallel_for(std::ssize(wave.copies), 1, [&](runtime::RangeSource& ranges) {
      for (Interval range = ranges.next(); !range.empty(); range = ranges.next()) {
        for (const RemoteCopy& copy : std::span(wave.copies).subspan(range.begin, range.size()))
          copy.source->read_memory(copy.to, copy.from);
      }
    });
    // The sources take turns, so that all of them pack meanwhile.
    size_t rounds = 0;
    for (const std::vector<Chunk>& own : wave.chunks) rounds = std::max(rounds, own.size());
    for (size_t turn = 0; turn < rounds * sources_.size(); ++turn) {
      const size_t rank = (first_source + turn) % sources_.size();
      if (turn / sources_.size() >= wave.chunks[rank].size()) continue;
      take_chunk(sources_[rank], wave.chunks[rank][turn / sources_.size()]);
    }
    for (const Plans& stage : waves_[number].afterwards) streams_.enqueue(stage);
  }
}

std::string Pull::transports() const { return fmt::format("{}", fmt::join(transports_, ", ")); }

}  // namespace restride::checkpoint::weight_sync
