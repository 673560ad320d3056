#include "checkpoint/sync/receiving/chunks.h"

#include <algorithm>

namespace restride::checkpoint::weight_sync {

std::vector<Bundle> cut_into_bundles(std::span<const Task* const> tasks, int64_t most_task_bytes) {
  std::vector<Bundle> bundles;
  std::map<std::vector<int64_t>, size_t> unpaired;
  for (const Task* whole : tasks) {
    whole->split(most_task_bytes, [&](const Task& task) {
      if (const Read& read = task.read; read.form != Read::Form::kValues) {
        const Device to = task.to.device();
        std::vector<int64_t> box = {static_cast<int64_t>(to.type), to.index, read.part};
        for (const Dims* dims : {&read.start, &read.shape, &read.dims})
          box.insert(box.end(), dims->begin(), dims->end());
        if (const auto pair = unpaired.extract(box))
          return bundles[pair.mapped()].tasks.push_back(task);
        unpaired.emplace(std::move(box), bundles.size());
      }
      bundles.push_back({{task}});
    });
  }
  return bundles;
}

Task Bundle::unconverted(const Tensor& bytes, int64_t offset_bytes) const {
  Task task = tasks[0];
  task.read.form = Read::Form::kValues;
  task.to = view_in(bytes, offset_bytes, task.read.shape, task.part_dtype);
  return task;
}

int64_t Bundle::unconverted_room() const {
  return room_for(tasks[0].read.shape, tasks[0].part_dtype);
}

int64_t room_for(std::span<const Bundle> bundles) {
  int64_t size_bytes = 0;
  for (const Bundle& bundle : bundles) {
    for (const Task& task : bundle.tasks) size_bytes += room_for(task);
  }
  return size_bytes;
}

std::vector<std::vector<Bundle>> cut_into_chunks(std::span<const Task* const> tasks,
                                                 const Source& source,
                                                 const SenderCatalog& sender) {
  const Carrier& carrier = source.carrier.value();
  // Quarters leave less of a slot empty than larger pieces would.
  std::vector<Bundle> bundles = cut_into_bundles(tasks, carrier.slot_bytes() / 4);
  for (Bundle& bundle : bundles) {
    // Only layouts are compared, so any host memory can stand for the scratch.
    const Task task = bundle.unconverted(carrier.memory, 0);
    bundle.is_readable = bundle.tasks[0].to.device() == Device() &&
                         source.readable(task, sender.shapes[task.rank].at(task.read.part));
  }
  std::ranges::stable_partition(bundles, std::not_fn(&Bundle::is_readable));

  struct OpenChunk {
    size_t number;
    int64_t free_bytes;
  };
  std::vector<std::vector<Bundle>> chunks;
  std::map<std::tuple<DeviceType, int, DeviceType, int>, OpenChunk> open;
  for (Bundle& bundle : bundles) {
    const Device from = source.device_of(bundle.tasks[0].read.part);
    const Device to = bundle.tasks[0].to.device();
    OpenChunk& chunk = open[{from.type, from.index, to.type, to.index}];
    const int64_t size_bytes = room_for({&bundle, 1});
    if (size_bytes > chunk.free_bytes) {
      chunk = {chunks.size(), carrier.slot_bytes()};
      chunks.emplace_back();
    }
    chunk.free_bytes -= size_bytes;
    chunks[chunk.number].push_back(std::move(bundle));
  }
  return chunks;
}

}  // namespace restride::checkpoint::weight_sync
