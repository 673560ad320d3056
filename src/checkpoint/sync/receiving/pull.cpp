#include "checkpoint/sync/receiving/pull.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/device/thread_pool.h"

namespace restride::checkpoint::weight_sync {
namespace {

/// Enough for a chunk of float64 that travels as FP8. One of scales alone could be far larger.
constexpr int64_t kMostScratchSlots = 8;

}  // namespace

void Pull::RemoteCopies::add(const Task& task, const Source& source, const Dims& part_shape) {
  task.split(kMostReadBytes, [&](const Task& piece) {
    copies.push_back({&source, piece.to, source.readable(piece, part_shape).value()});
  });
}

void Pull::RemoteCopies::run() const {
  runtime::parallel_for(std::ssize(copies), 1, [&](runtime::RangeSource& ranges) {
    for (Interval range = ranges.next(); !range.empty(); range = ranges.next()) {
      for (const Copy& copy : std::span(copies).subspan(range.begin, range.size()))
        copy.source->read_memory(copy.to, copy.from);
    }
  });
}

Pull::Pull(std::span<const Wave> waves, const SenderCatalog& sender, std::span<Source> sources,
           const Venue& venue, OwnStreams& streams)
    : waves_(waves),
      sender_(sender),
      sources_(sources),
      streams_(streams),
      bound_(waves.size()),
      is_mapped_(sources.size()),
      routes_(sources.size()) {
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
        bound.remote.add(task, source, shape);
      } else {
        carried[task.rank][number].push_back(&task);
      }
    }
    bound.moves = std::move(moves).compile("receive");
    if (!bound.remote.copies.empty()) transports_.insert("single copy");
  }
  for (size_t rank = 0; rank < sources.size(); ++rank) {
    if (!std::ranges::all_of(carried[rank], std::ranges::empty)) route(rank, carried[rank], venue);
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
    for (std::vector<Bundle>& bundles : cut_into_chunks(carried[number], source, sender_)) {
      const Tensor slot = carrier.slot(std::ssize(described), room_for(bundles));
      const Tensor packed =
          source.access.on(bundles[0].tasks[0].to.device(), slot, carrier, streams_);
      Json& reads = described.emplace_back(Json::array());
      MoveBatch moves;
      int64_t offset = 0;
      int64_t unconverted_bytes = 0;
      for (const Bundle& bundle : bundles) {
        for (const Task& task : bundle.tasks) {
          reads.push_back(describe_read(task.read, task.dtype_in_transit()));
          moves.add(Read::Form::kValues, task.to,
                    view_in(packed, offset, task.to.shape(), task.dtype_in_transit()));
          offset += room_for(task);
        }
        unconverted_bytes += bundle.unconverted_room();
      }
      if (!std::ranges::all_of(bundles, &Bundle::is_readable) ||
          unconverted_bytes > kMostScratchSlots * carrier.slot_bytes()) {
        bundles = {};
      } else {
        scratch_bytes_ = std::max(scratch_bytes_, unconverted_bytes);
      }
      routes_[rank].chunks.push_back(
          {number, slot, packed,
           std::move(moves).compile("receive", plan::Context{total_bytes_, total_bytes_}),
           std::move(bundles)});
    }
  }
  source.talk->say("route", {{"chunks", std::move(described)}});
}

void Pull::take_chunk(Source& source, Route& route) {
  const Carrier& carrier = source.carrier.value();
  const Chunk& chunk = route.chunks[route.next];
  // The sender may have begun one chunk for each slot, and no more.
  while (route.next + carrier.num_slots < route.end) {
    Chunk& last = route.chunks[route.end - 1];
    if (last.wave != chunk.wave || last.readable.empty() || source.talk->link.check()) break;
    read_chunk(source, last);
    --route.end;
  }
  ++route.next;
  source.talk->expect("packed");
  const auto free_slot = [&] { source.talk->say("taken", {{"end", route.end}}); };
  if (carrier.move) {
    free_slot();
    carrier.move(chunk.slot);
  }
  if (chunk.packed.device() != chunk.slot.device()) streams_.copy(chunk.packed, chunk.slot);
  streams_.run(chunk.unpacking);
  if (!carrier.move) free_slot();
}

void Pull::read_chunk(const Source& source, Chunk& chunk) {
  if (chunk.converting.empty()) {
    if (!scratch_) scratch_ = streams_.allocate(scratch_bytes_, Device());
    MoveBatch moves;
    for (int64_t offset = 0; const Bundle& bundle : chunk.readable) {
      const Task values = bundle.unconverted(*scratch_, offset);
      chunk.reading.add(values, source, sender_.shapes[values.rank].at(values.read.part));
      for (const Task& task : bundle.tasks) moves.add(task.read.form, task.to, values.to);
      offset += bundle.unconverted_room();
    }
    chunk.converting =
        std::move(moves).compile("receive", plan::Context{total_bytes_, total_bytes_});
  }
  chunk.reading.run();
  streams_.run(chunk.converting);
}

void Pull::run(size_t first_source, FunctionRef<void()> before_writing) {
  for (size_t rank = 0; rank < sources_.size(); ++rank) {
    Route& route = routes_[rank];
    route.next = 0;
    route.end = std::ssize(route.chunks);
    if (is_mapped_[rank]) sources_[rank].settle();
    if (!route.chunks.empty()) sources_[rank].talk->say("pull");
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
    wave.remote.run();
    const auto has_more = [&](const Route& route) {
      return route.next < route.end && route.chunks[route.next].wave == number;
    };
    // The sources take turns, so that all of them pack meanwhile.
    while (std::ranges::any_of(routes_, has_more)) {
      for (size_t turn = 0; turn < sources_.size(); ++turn) {
        const size_t rank = (first_source + turn) % sources_.size();
        if (has_more(routes_[rank])) take_chunk(sources_[rank], routes_[rank]);
      }
    }
    for (const Plans& stage : waves_[number].afterwards) streams_.enqueue(stage);
  }
}

std::string Pull::transports() const {
  std::set<std::string> names = transports_;
  for (const Route& route : routes_) {
    if (route.end < std::ssize(route.chunks)) names.insert("single copy");
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace restride::checkpoint::weight_sync
